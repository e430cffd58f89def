"""Makes every process look for a kernel under the same key in Triton's cache."""

import sys

from triton.runtime.jit import JITFunction


def settle_cache_keys() -> None:
    """Hash the kernels in a fixed order, before any is launched.

    A kernel's key covers the constants of only those callees that were hashed before it (Triton 3.6 and 3.7).
    So processes that launch in different orders would each compile it again.
    """
    for name in sorted(name for name in sys.modules if name.startswith(f"{__package__}.")):
        for function in vars(sys.modules[name]).values():
            if isinstance(function, JITFunction) and function.fn.__module__ == name:
                _ = function.cache_key
