"""Gluon kernels for sm_90. All of them read the one `hopper` layout."""

from riffle8.backends.hopper.linear_large_m import LargeMLinear
from riffle8.backends.hopper.linear_small_m import SmallMLinear, SmallMQuantizeLinear

KERNELS = (SmallMQuantizeLinear(), SmallMLinear(), LargeMLinear())
