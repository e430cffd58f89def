"""Where a prompt may be cut, if the tokens of each of its images see each other."""

from bisect import bisect_left
from collections.abc import Iterable

from transom.kv.layout import KVLayout


class WholeImages:
    """No chunk, hit, replay or hand-over begins or ends inside an image. With pages of 4 tokens:

    page       0       | 1       | 2         | 3
    position   0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12
    image        a a a   a   b b   b

    A chunk may end at 1, 5, 6 or 9. A hit of two pages would end inside b, and one of a page inside a.
    """

    def __init__(self, runs: Iterable[tuple[int, int]] = (), page_size: int = 1) -> None:
        """`runs` has each image's position and length."""
        self.spans = sorted((start, start + length) for start, length in runs if length > 1)
        self._starts, self._page_size = [start for start, _ in self.spans], page_size

    def before(self, position: int) -> int:
        """`position`, or the start of the image that a cut there would split."""
        return self._around(position)[0]

    def chunk_end(self, start: int, end: int) -> int:
        """A chunk stops short of an image that it cannot hold, unless it would then be empty."""
        first, stop = self._around(end)
        return first if first > start else stop

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        return self.spans[bisect_left(self._starts, start) : bisect_left(self._starts, end)]

    def allows_hit(self, pages: int) -> bool:
        return self.before(position := pages * self._page_size) == position

    def hit_pages(self, pages: int) -> int:
        """The most of these pages that end outside every image."""
        while not self.allows_hit(pages):
            pages = self.before(pages * self._page_size) // self._page_size
        return pages

    def replay(self, full_pages: int, layout: KVLayout) -> tuple[int, int]:
        """The pages at which the rebuild of a window starts and ends, given so much full KV.

        An image does not make errors last longer. Its tokens see no further back than text does, and what
        they see ahead is exact no later than they are.
        """
        end = self.hit_pages(full_pages)
        return self.hit_pages(end - layout.replay_pages), end

    def window_claim(self, position: int, layout: KVLayout) -> int:
        """The most window pages that one image from `position` on needs in its step."""
        if not layout.window:
            return 0
        ahead = self.spans[bisect_left(self._starts, position) :]
        return max((layout.pages_for(end) - layout.window_behind(at).start for at, end in ahead), default=0)

    def _around(self, position: int) -> tuple[int, int]:
        earlier = bisect_left(self._starts, position)
        if earlier and position < self.spans[earlier - 1][1]:
            return self.spans[earlier - 1]
        return position, position


NO_IMAGES = WholeImages()
