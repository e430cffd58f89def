"""Judges the 8-bit products, which no tolerance for exact kernels would pass."""

import torch

from transom.kernels.check_products import Operands, assert_rows_close
from transom.kernels.reference import Kernels

# Rounding both sides moves a product by about 1% of its size. An expert has three products.
INT8_TOLERANCE, INT8_EXPERT_TOLERANCE = 0.02, 0.04
_HIDDEN, _WIDTH = 1000, 120


def check_int8(kernels: Kernels, dtype: torch.dtype) -> None:
    """Raise AssertionError if a product is wrong on small shapes."""
    make, both = Operands(dtype, torch.device("cpu")), (kernels, Kernels())
    weight, x = make.weight(320, _HIDDEN), make.activations(17, _HIDDEN)
    actual, expected = (each.linear(weight, None, dtype)(x) for each in both)
    assert_rows_close(actual, expected, INT8_TOLERANCE, "int8 linear")
    weights, choices = (
        (make.weight(3, 2 * _WIDTH, _HIDDEN), make.weight(3, _HIDDEN, _WIDTH)),
        make.choices(17, 3, 2),
    )
    actual, expected = (each.experts(*weights, 0, dtype)(x, *choices) for each in both)
    assert_rows_close(actual, expected, INT8_EXPERT_TOLERANCE, "int8 experts")
