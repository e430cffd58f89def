"""The model as the flags change it, and one rank's share of that. Workers and the doctor both use it."""

from dataclasses import replace

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.kv.layout import KVLayout
from transom.models.parallel import Group
from transom.settings.engine import MOST_DRAFTS, EngineConfig


def apply_options(spec: ModelSpec, config: EngineConfig, stored_drafts: int) -> ModelSpec:
    if config.window_keys:
        if spec.windowed.window is None:
            raise SetupError("--window-keys is set, but the model has no window layers")
        spec = replace(spec, windowed=replace(spec.windowed, window=config.window_keys))
    drafts = min(stored_drafts, MOST_DRAFTS) if config.mtp is None else config.mtp
    if drafts > stored_drafts:
        raise SetupError(f"--mtp {drafts} is more than the checkpoint's {stored_drafts} MTP layers")
    if drafts and (spec.windowed.window or 0) <= drafts:
        raise SetupError(f"{drafts} MTP layers need a window of more than {drafts} keys; set --mtp 0")
    return spec.with_drafts(drafts)


def rank_share(spec: ModelSpec, group: Group) -> ModelSpec:
    full, windowed = (
        replace(shape, query_heads=len(group.heads(shape).queries), kv_heads=len(group.heads(shape).kv))
        for shape in (spec.full, spec.windowed)
    )
    return replace(spec, full=full, windowed=windowed)


def fullest_layout(spec: ModelSpec, tp: int, page_size: int, value_bytes: int) -> KVLayout:
    """The last rank holds the most heads."""
    return KVLayout.of(rank_share(spec, Group(tp - 1, tp)), page_size, value_bytes)
