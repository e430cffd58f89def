"""Keeps Python's cycle collector off the hot paths."""

import gc

# A large step holds a few thousand short-lived objects at once. With the default of 700, each step would
# age some of them, until a full collection walked every object of the process.
_THRESHOLDS = (10_000, 2, 4)


def settle_collector() -> None:
    """Call it once a service has started. What exists by then is never looked at again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
