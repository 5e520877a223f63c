"""Gluon kernels for sm_90. All of them read the one `hopper` layout."""

from riffle8.backends.hopper.grouped_linear import GroupedLinear
from riffle8.backends.hopper.linear_large_m import LargeMLinear
from riffle8.backends.hopper.linear_small_m import SmallMLinear, SmallMQuantizeLinear
from riffle8.backends.hopper.linear_weight_only import WeightOnlyLinear
from riffle8.backends.hopper.linear_weight_only_large_m import WeightOnlyLargeMLinear

KERNELS = (
    SmallMQuantizeLinear(),
    SmallMLinear(),
    LargeMLinear(),
    WeightOnlyLinear(),
    WeightOnlyLargeMLinear(),
    GroupedLinear(),
)
