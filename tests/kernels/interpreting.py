"""Makes Triton's interpreter quicker, and as faithful to a GPU as these tests need."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


@pytest.fixture(autouse=True)
def skip_discarded_overflow_checks(monkeypatch):
    """The interpreter spends much of its time on integer overflow checks whose results it ignores."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def faithful_narrow_floats(monkeypatch):
    """Left alone, it multiplies bfloat16 as integers, truncates to it, and reads an FP8 NaN as 480."""
    builder = interpreter.interpreter_builder
    convert, dot = interpreter._convert_float, builder.create_dot

    def convert_faithfully(data, source, target, rounding):
        if source == tl.float8e4nv:
            return FP8_VALUES[data].astype(f"float{target.primitive_bitwidth}")
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(data.copy()).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        return convert(data, source, target, rounding)

    def widen(operand):
        if operand.dtype not in (tl.bfloat16, tl.float8e4nv):
            return operand
        data = convert_faithfully(operand.data, operand.dtype, tl.float32, None)
        return interpreter.TensorHandle(data.view(np.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_convert_float", convert_faithfully)
    monkeypatch.setattr(builder, "create_dot", lambda a, b, *rest: dot(widen(a), widen(b), *rest))
