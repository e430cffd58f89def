"""What services say to each other. Plain dataclasses, so that the scheduler needs no codec."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from transom.kv.frames import NO_ARENA, ArenaSize
from transom.kv.layout import KVLayout, PoolName, Tier
from transom.wire.media import Media, MediaUse

WIRE_VERSION = 2

Role = Literal["prefill", "decode", "encoder"]
Region = Literal["full", "window", "embeddings"]  # memory that NIXL reads
NixlBackend = Literal["UCX", "LIBFABRIC"]
FinishReason = Literal["stop", "length"]
# Invalid: no worker like this one could serve the request. The others may pass on another try, which for
# media begins with giving the bytes to an encoder again.
FailureKind = Literal["invalid", "overloaded", "lost", "media"]

TOKEN_BYTES = 4


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Prompts travel packed, so that a long one costs a copy and not an object per token."""
    return array("I", tokens).tobytes()


def _check_packed(tokens: bytes) -> None:
    if len(tokens) % TOKEN_BYTES:
        raise ValueError(f"tokens take {TOKEN_BYTES} bytes each")


class Ticket(NamedTuple):
    request: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # score each token, and this many of the likeliest beside it


class Score(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest
    top: list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Hit:
    """What the worker that prefilled a request found in its cache."""

    device_tokens: int
    window_lost_tokens: int
    host_tokens: int = 0
    store_tokens: int = 0
    rebuilt_tokens: int = 0
    borrowed_tokens: int = 0  # read from a `Holder`


@dataclass(frozen=True, slots=True)
class Holder:
    """A decoder that has more of a prompt than the worker that is to compute it."""

    address: str  # a `peer_address`
    domain: int
    pages: int  # whose full KV it has
    start: int  # the page at which computing can then begin; an earlier one if the window must be rebuilt

    @property
    def has_window(self) -> bool:
        return self.start == self.pages


# Commands. A client sends them in POSTs, and repeating one is harmless.


@dataclass(frozen=True, slots=True)
class Generate:
    """Router to decoder."""

    ticket: Ticket
    tokens: bytes
    sampling: Sampling
    salt: str = ""
    domain: int = 0
    prefiller: str | None = None  # a `peer_address`
    prefiller_domain: int = 0
    generated: int = 0  # how many of the tokens are an earlier attempt's output
    media: Sequence[Media] = ()
    grammar: str = ""  # llguidance's, for the whole output
    prompt_logprobs: int | None = None  # the decoder then computes all of the prompt itself
    holder: Holder | None = None  # for the decoder, should it prefill
    prefiller_holder: Holder | None = None

    def __post_init__(self) -> None:
        _check_packed(self.tokens)


@dataclass(frozen=True, slots=True)
class Prefill:
    """Decoder to prefiller: compute all but the prompt's tail, and lease the pages."""

    ticket: Ticket
    tokens: bytes
    salt: str = ""
    domain: int = 0
    media: Sequence[Media] = ()
    holder: Holder | None = None

    def __post_init__(self) -> None:
        _check_packed(self.tokens)


@dataclass(frozen=True, slots=True)
class Borrow:
    """Worker to `Holder`: pin these pages. The answer is `Lent`, or `Returned` for a refusal."""

    ticket: Ticket
    domain: int
    keys: list[bytes]  # from the prompt's start
    first: int  # full pages are wanted from here on
    window: bool  # and the window behind the last


@dataclass(frozen=True, slots=True)
class Return:
    """The borrower reads no more. The answer is `Returned`."""

    ticket: Ticket
    domain: int


@dataclass(frozen=True, slots=True)
class Embed:
    """Worker to encoder: lease the embeddings of one of an item's pieces."""

    ticket: Ticket
    use: MediaUse
    key: bytes
    piece: int
    rows: int
    holder: str


@dataclass(frozen=True, slots=True)
class Watch:
    """Router to worker: send a snapshot, and `Changes` from then on."""

    domain: int = 0


@dataclass(frozen=True, slots=True)
class Renew:
    tickets: list[Ticket]


@dataclass(frozen=True, slots=True)
class Release:
    """Every read has ended. The answer is `Released`."""

    ticket: Ticket


@dataclass(frozen=True, slots=True)
class Abort:
    ticket: Ticket


# Results. They return on the client's stream, in order.


@dataclass(frozen=True, slots=True)
class Leased:
    """The prompt is admitted, and these will be its full pages. From an encoder: these hold the piece."""

    ticket: Ticket
    full_pages: list[int]
    hit: Hit = Hit(0, 0)


class Home(NamedTuple):
    """Where a prefiller stores a request's pages. Its decoder may write first, and must choose the same."""

    family: int
    shared: int  # leading pages that lie elsewhere


@dataclass(frozen=True, slots=True)
class Progress:
    """KV before `computed` may be read. The last report lists the window's pages."""

    ticket: Ticket
    computed: int
    window_pages: list[int] = field(default_factory=list)
    home: Home | None = None


@dataclass(frozen=True, slots=True)
class Released:
    ticket: Ticket
    held: bool  # the pages stayed pinned until the release, so what was read is good


@dataclass(frozen=True, slots=True)
class Lent:
    ticket: Ticket
    full_pages: list[int]
    window_pages: list[int]


@dataclass(frozen=True, slots=True)
class Returned:
    ticket: Ticket
    held: bool  # as for `Released`


@dataclass(frozen=True, slots=True)
class Started:
    """The decoder holds the request's KV, or will compute it itself."""

    ticket: Ticket
    hit: Hit
    handed_over: bool
    transferred_bytes: int


@dataclass(slots=True)
class Tokens:
    ticket: Ticket
    ids: list[int]
    finish: FinishReason | None = None
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()  # with the first tokens, for all of the prompt but its first


@dataclass(frozen=True, slots=True)
class Failed:
    ticket: Ticket
    kind: FailureKind
    reason: str
    encoder: str = ""  # the address of the one that failed


# A domain's cache and queue, sent to those who watch it.


@dataclass(frozen=True, slots=True)
class PoolChanges:
    tier: Tier
    pool: PoolName
    added: list[bytes]
    removed: list[bytes]


@dataclass(frozen=True, slots=True)
class Queued:
    """A request whose prompt is unfinished."""

    ticket: Ticket
    length: int
    position: int  # the worker has yet to compute the tokens from here on
    due_in: float  # seconds; the earliest due runs first
    keys: list[bytes]  # listed the first time only, and never for a prompt that is computed elsewhere


@dataclass(frozen=True, slots=True)
class Changes:
    domain: int
    number: int  # one more than the last, except in a snapshot
    pools: list[PoolChanges]
    queued: list[Queued]
    dequeued: list[Ticket]
    snapshot: bool = False  # it replaces all that came before


# A worker's account of itself, sent to every client.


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


@dataclass(frozen=True, slots=True)
class PoolUse:
    """Frames, or one kind's pages. Free frames are free pages of either kind, so a kind's total moves."""

    total: int = 0
    free: int = 0
    cached: int = 0
    pinned: int = 0
    quarantined: int = 0


@dataclass(frozen=True, slots=True)
class StoreUse:
    read_problem: str | None = None
    write_problem: str | None = None
    unwritten_pages: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    failed_reads: int = 0
    failed_writes: int = 0
    abandoned_fetches: int = 0  # requests that went on without the store, as it was sick or slow
    missing_pages: int = 0  # they were expected, and a read found them gone or damaged


@dataclass(frozen=True, slots=True)
class ExpertUse:
    """Balance is the mean load over the highest, lately, averaged over layers."""

    rank_tokens: list[int]  # routed to each rank's experts so far
    rank_balance: float
    expert_balance: float


class Transport(NamedTuple):
    """How NIXL reads one kind of memory from peers."""

    memory: Literal["gpu", "host"]  # the peer's
    name: str  # such as tcp, cma, cuda_ipc or rc_mlx5, with + between several

    @property
    def is_gpu_over_tcp(self) -> bool:
        return self.memory == "gpu" and "tcp" in self.name


WAIT_BOUNDS = (0.005, 0.02, 0.08, 0.3, 1.25, 5, 20, 80, 320)


@dataclass(frozen=True, slots=True)
class Waits:
    """A histogram of the seconds that requests waited for their pages."""

    counts: tuple[int, ...] = (0,) * (len(WAIT_BOUNDS) + 1)
    seconds: float = 0.0

    def plus(self, seconds: float) -> "Waits":
        counts = list(self.counts)
        counts[bisect_left(WAIT_BOUNDS, seconds)] += 1
        return Waits(tuple(counts), self.seconds + seconds)


@dataclass(frozen=True, slots=True)
class Load:
    """Also the heartbeat."""

    domain: int = 0
    running: int = 0
    waiting: int = 0
    full: PoolUse = PoolUse()
    window: PoolUse = PoolUse()
    host_full: PoolUse = PoolUse()
    host_window: PoolUse = PoolUse()
    frames: PoolUse = PoolUse()  # a frame is in the state of its most firmly held page
    host_frames: PoolUse = PoolUse()
    claimed_window_pages: int = 0  # that running requests have, or are promised
    store: StoreUse | None = None
    steps: int = 0
    replayed_steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    returning_tokens: int = 0  # of prompts, that it had held for a conversation which then came back
    returning_missed_tokens: int = 0  # those of them that it had to compute again
    drafted_tokens: int = 0  # that were verified
    accepted_tokens: int = 0
    experts: ExpertUse | None = None  # the whole worker's, in its first domain's report
    transports: tuple[Transport, ...] = ()  # likewise: all that its reads have taken so far
    decoding: int = 0
    decoding_keys: int = 0  # their contexts, summed
    turnover: float = 0.0  # how many times full pages refilled the arena in the last few minutes
    rates: Rates = Rates()
    waits: Waits = Waits()
    backlog_seconds: float = 0.0  # predicted, to compute all the queued prompts


@dataclass(frozen=True, slots=True)
class PoolMemory:
    address: int = 0
    pages: int = 0
    page_bytes: int = 0
    heads: tuple[int, int] = (0, 0)  # the range of KV heads that this rank holds
    stride: int = 0  # bytes from one page to the next


@dataclass(frozen=True, slots=True)
class RankMemory:
    """What NIXL needs in order to read one rank's pools."""

    domain: int
    agent: str
    metadata: bytes
    gpu: int | None
    full: PoolMemory = PoolMemory()
    window: PoolMemory = PoolMemory()
    embeddings: PoolMemory = PoolMemory()
    backend: NixlBackend = "UCX"

    def pool(self, name: Region) -> PoolMemory:
        return {"full": self.full, "window": self.window, "embeddings": self.embeddings}[name]


@dataclass(frozen=True, slots=True)
class Origin:
    """Which version of a model a service has loaded."""

    commit: str | None = None  # the hub's; a plain folder has none
    text_files: dict[str, str] = field(default_factory=dict)  # digests of the tokenizer and the template

    def conflict(self, other: "Origin", owner: str) -> str | None:
        """Why a service of the `other` origin cannot work with this one, which is the `owner`'s."""
        if self.commit and other.commit:
            if self.commit == other.commit:
                return None
            return (
                f"it has commit {other.commit} of the model, and {owner} has {self.commit}; "
                "start them with the same --revision"
            )
        for name, digest in self.text_files.items():
            if other.text_files.get(name, digest) != digest:
                return f"its {name} differs from {owner}'s; start them with the same files"
        return None


@dataclass(frozen=True, slots=True)
class EngineInfo:
    config_digest: str
    kv_format: str
    layout: KVLayout
    store: str  # the same for workers that share one, and empty without one
    max_context: int
    max_running: int
    local_prefill_tokens: int
    queue_patience: float
    bucket: tuple[int, int]  # a prefiller is meant for prompts of at least the first length, below the second
    ranks: list[RankMemory]
    arena: ArenaSize = NO_ARENA
    origin: Origin = field(default_factory=Origin)

    @property
    def pairing(self) -> str:
        """Workers pair only when this agrees."""
        return f"'{self.kv_format}' over {self.ranks[0].backend}"


@dataclass(frozen=True, slots=True)
class EncoderInfo:
    config_digest: str
    identity: str  # encoders stand in for each other only when this agrees
    memory: RankMemory
    origin: Origin = field(default_factory=Origin)


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """The first message of a stream, sent again when it changes."""

    id: str  # fresh at each start
    role: Role
    pid: int
    engine: EngineInfo | None = None  # set once the model is loaded
    draining: bool = False
    encoder: EncoderInfo | None = None  # likewise

    @property
    def is_loaded(self) -> bool:
        return bool(self.engine or self.encoder)

    @property
    def memories(self) -> list[RankMemory]:
        return self.engine.ranks if self.engine else [self.encoder.memory] if self.encoder else []


@dataclass(frozen=True, slots=True)
class LinkLost:
    """From a worker's front to its engine: the client or peer that this is filed under has gone."""

    reason: str


Command = Generate | Prefill | Borrow | Return | Embed | Watch | Renew | Release | Abort
Result = Leased | Progress | Released | Lent | Returned | Started | Tokens | Failed
Message = Command | Result | Changes | Load | EngineInfo | WorkerInfo | LinkLost


def peer_address(worker_id: str, url: str) -> str:
    """Names one run of a worker, so that its successor at the same URL is never mistaken for it."""
    return f"{worker_id}@{url}"


def split_peer_address(address: str) -> tuple[str, str]:
    """The worker's id and URL. The URL is empty if the address is a client's."""
    worker_id, _, url = address.partition("@")
    return worker_id, url
