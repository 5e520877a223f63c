"""Gluon kernels for gfx942 and gfx950. All of them read the `mfma16` and the `mfma32` layout."""

from riffle8.backends.cdna.grouped_linear import GroupedLinear
from riffle8.backends.cdna.linear_large_m import LargeMLinear
from riffle8.backends.cdna.linear_small_m import SmallMLinear

KERNELS = (SmallMLinear(), LargeMLinear(), GroupedLinear())
