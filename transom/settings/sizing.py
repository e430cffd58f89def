"""From settings to arena sizes and a scheduler's limits. Real and simulated workers share it."""

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.kv.frames import NO_ARENA, ArenaSize, frame_bytes, pages_per_frame, size_arena
from transom.kv.layout import KVLayout
from transom.settings.engine import USUAL_ROWS, SchedulingConfig
from transom.settings.limits import SchedulerConfig
from transom.settings.role import WorkerRole

_SHORT_CONTEXT = 2048
_LONGEST_WHOLE_IMAGE = 1120  # tokens, in Gemma 4 at its finest
_KV_OVER_SLOT_STATE = 16


def wanted_context(spec: ModelSpec, config: SchedulingConfig) -> int:
    if config.max_context and config.max_context > spec.max_positions:
        raise SetupError(
            f"--max-context {config.max_context} is over the model's {spec.max_positions} positions"
        )
    return config.max_context or spec.max_positions


def longest_image(spec: ModelSpec) -> int:
    is_whole = spec.full.sees_whole_images or spec.windowed.sees_whole_images
    return _LONGEST_WHOLE_IMAGE if is_whole and spec.media_kinds else 0


def slot_bytes(spec: ModelSpec, config: SchedulingConfig) -> int:
    """What each rank keeps for each of --max-running: two page tables, and a count of each token."""
    return 4 * (2 * wanted_context(spec, config) // config.page_size + spec.vocab_size)


def choose_max_running(
    spec: ModelSpec, layout: KVLayout, role: WorkerRole, config: SchedulingConfig, rank_memory: int
) -> int:
    """Enough that memory is the limit, down to short contexts."""
    if config.max_running:
        return config.max_running
    full_per_frame, window_per_frame = pages_per_frame(layout)
    frame = frame_bytes(layout, full_per_frame, window_per_frame)
    request = layout.pages_for(min(_SHORT_CONTEXT, wanted_context(spec, config))) * frame // full_per_frame
    request += (layout.window_pages + 1) * frame // window_per_frame if layout.window else 0
    fitting = rank_memory // max(request, _KV_OVER_SLOT_STATE * slot_bytes(spec, config))
    return min(max(fitting, USUAL_ROWS), role.most_running)


def size_scheduler(
    spec: ModelSpec,
    layout: KVLayout,
    role: WorkerRole,
    config: SchedulingConfig,
    memory: int,
    default_chunk_size: int,
    default_host_memory: int = 0,
    ranks: int = 1,
) -> tuple[ArenaSize, SchedulerConfig]:
    """`layout` is the share of one of `ranks`. The KV format is for the caller, who knows the weights."""
    chunk_size, context = config.chunk_size or default_chunk_size, wanted_context(spec, config)
    host_memory = config.host_bytes()
    sizes = size_arena(layout, memory, config.memory_bytes()[1], ranks)
    return sizes, SchedulerConfig(
        kv_format="",
        vocab_size=spec.vocab_size,
        max_context=min(context, sizes.full * layout.page_size),
        max_running=choose_max_running(spec, layout, role, config, memory // ranks),
        chunk_size=chunk_size,
        longest_image=longest_image(spec),
        local_prefill_tokens=config.local_prefill_tokens,
        queue_patience=config.queue_patience,
        host_sizes=_size_host(layout, default_host_memory if host_memory is None else host_memory, ranks),
    )


def _size_host(layout: KVLayout, memory: int, ranks: int) -> ArenaSize:
    if not memory:
        return NO_ARENA
    try:
        return size_arena(layout, memory, ranks=ranks)
    except SetupError as error:
        raise SetupError(str(error).replace("--kv-memory", "--host-kv-memory")) from error
