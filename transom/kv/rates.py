"""How long a worker takes to compute KV or to load it, as it has measured."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rates:
    """Seconds per unit of work. The defaults only give proportions for the first measurements to scale."""

    measured: bool = False
    step: float = 5e-3
    token: float = 1e-4  # of a prompt
    pair: float = 2e-9  # of a prompt token and an earlier token that it attends to
    decode_row: float = 3e-4
    decode_key: float = 1e-8  # per token of a decoding request's context
    read_byte: float = 0.0  # from a prefiller
    host_byte: float = 5e-11
    store_byte: float = 1e-10
    borrowed_byte: float = 1e-10
    chunk_size: int = 8192

    def prompt_seconds(self, position: int, length: int) -> float:
        """To compute a prompt from `position` up to its last token, which the first decode step takes."""
        tokens = max(0, length - 1 - position)
        steps = -(-tokens // self.chunk_size)
        return steps * self.step + tokens * (self.token + self.pair * (position + tokens / 2))

    def decode_seconds(self, rows: int, keys: int) -> float:
        return self.step + rows * self.decode_row + keys * self.decode_key
