"""A fake encoder for the simulation. A row holds its item's key and its number."""

from itertools import accumulate, count, groupby, pairwise

from transom.wire.media import PAGE_ROWS, Media, MediaUse
from transom.wire.messages import Abort, Embed, Leased, LinkLost, Release, Released


def media(key, runs, pieces):
    return Media("item", bytes([key]), runs, pieces, MediaUse("image"), "encoder")


def random_media(rng, positions, *, whole=False):
    """Keys are few, so that different items often meet on the same tokens."""
    chosen = [at for at in positions[rng.randrange(len(positions)) :] if rng.random() < 0.8] or [positions[0]]
    groups = [[at for _, at in run] for _, run in groupby(enumerate(chosen), lambda pair: pair[1] - pair[0])]
    cuts = sorted({0, len(chosen), *rng.choices(range(len(chosen)), k=rng.randint(0, 3))})
    if whole:
        cuts = [cut for cut in cuts if cut in accumulate(map(len, groups), initial=0)]
    pieces = [stop - start for start, stop in pairwise(cuts)]
    key = bytes([rng.randrange(3), *pieces])
    return Media("item", key, [(run[0], len(run)) for run in groups], pieces, MediaUse("image"), "encoder")


class Encoder:
    def __init__(self):
        self.items, self.leases, self.pages, self.served = {}, {}, {}, []
        self._page_numbers = count()

    def handle(self, sender, message):
        match message:
            case Embed(ticket, key=key, piece=piece, rows=rows):
                self.served.append((sender, piece))
                first = sum(self.items[key].pieces[:piece])
                values = [(int.from_bytes(key), row) for row in range(first, first + rows)]
                pages = {
                    next(self._page_numbers): values[i : i + PAGE_ROWS] for i in range(0, rows, PAGE_ROWS)
                }
                self.pages |= pages
                self.leases[sender, ticket] = list(pages)
                return [Leased(ticket, list(pages))]
            case Release(ticket):
                return [Released(ticket, self.end((sender, ticket)))]
            case Abort(ticket):
                self.end((sender, ticket))
            case LinkLost():
                for lease in [lease for lease in self.leases if lease[0] == sender]:
                    self.end(lease)
        return []

    def end(self, lease):
        pages = self.leases.pop(lease, [])
        for page in pages:
            del self.pages[page]
        return bool(pages)
