"""Activations of the form `x * share(x)`, in float32."""

import triton
import triton.language as tl


@triton.jit
def passed_share(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        share = tl.sigmoid(x * 1.702)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(x * (x * x * 0.0713548163 + 1.5957691216))
    else:
        tail = _normal_tail(tl.abs(x))
        share = tl.where(x < 0, tail, 1.0 - tail)
    return share


@triton.jit
def _normal_tail(x: tl.tensor) -> tl.tensor:
    """Of the normal distribution beyond x >= 0. With `tl.erf`, memory would wait for arithmetic.

    The polynomial is a minimax fit to its logarithm. It falls everywhere, so x needs no clamp.
    """
    exponent = x * -2.3349437e-06 + 3.373775e-05
    exponent = exponent * x - 0.00016129352
    exponent = exponent * x - 0.00019170434
    exponent = exponent * x + 0.0071268664
    exponent = exponent * x - 0.052533615
    exponent = exponent * x - 0.4591983
    exponent = exponent * x - 1.151106
    return tl.exp2(exponent * x - 1.0)
