"""Tokenises a text in pieces, with the result that the whole would give.

A tokenizer takes over 100 bytes of memory for each byte of its input, and cannot be stopped half way. A piece
may be tokenised wrongly near either end, so pieces overlap, and are joined where both agree with the overlap:

    piece      ───────────────────────┤
    overlap                ├──┬─────┬─┤     equal to the piece from its first quarter on
    following              ├──┴─────┴──────────────     equal to the overlap up to its last quarter
"""

import re
from collections.abc import Callable, Iterator

from transom_router.errors import Overflow

PIECE_CHARACTERS, _LARGEST_PIECE = 32 << 10, 512 << 10
_OVERLAP_TOKENS = 16
_SPACE = re.compile(rf"\s{{0,{_LARGEST_PIECE}}}\S?")  # how a run of it splits depends on the run's end


def encode_in_pieces(
    text: str,
    encode: Callable[[str], list[int]],
    longest_token: int,
    size: int = PIECE_CHARACTERS,
    context: int = 0,
) -> Iterator[list[int]]:
    width = _OVERLAP_TOKENS * longest_token

    def piece_end(start: int, least: int) -> int:
        found = _SPACE.match(text, least)
        if (end := found.end() if found else len(text)) - start > _LARGEST_PIECE:
            message = f"the prompt has a run of over {_LARGEST_PIECE} characters that cannot be split"
            raise Overflow(context, message)
        return end

    size = max(size, 4 * width)
    start, end, given = 0, piece_end(0, size), 0
    piece = encode(text[:end])
    while end < len(text):
        following_end = piece_end(end, end + size)
        # Within a repeated character, only some starts keep the tokens in step.
        for seam in range(end - width, end - width - longest_token, -1):
            overlap = encode(text[seam:end])
            quarter = len(overlap) // 4
            if quarter and piece[given:][quarter - len(overlap) :] == overlap[quarter:]:
                following = encode(text[seam:following_end])
                if following[: 3 * quarter] == overlap[: 3 * quarter]:
                    yield piece[given : quarter - len(overlap)]
                    start, piece, given = seam, following, quarter
                    break
        else:
            piece = encode(text[start : piece_end(start, following_end - 1)])
        end = following_end
    yield piece[given:]
