"""Run PyTorch models with 8-bit weights and activations, faster than in 16 bits."""

from typing import TYPE_CHECKING, Any

from riffle8 import old_names as _old_names  # noqa: F401  (lets released pickles load)
from riffle8 import overrides as _overrides  # noqa: F401  (registers PackedTensor's operators)
from riffle8.checkpoints import save_pretrained as _saving  # noqa: F401  (gives models theirs)
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.save import save
from riffle8.comparison import compare
from riffle8.convert.dequantize_model import dequantize_model
from riffle8.convert.quantize_model import quantize_model
from riffle8.convert.scheme import Scheme
from riffle8.functional import (
    add_layernorm_quantize,
    add_rmsnorm_quantize,
    compute_scale,
    from_codes,
    gelu_quantize,
    grouped_linear,
    linear,
    preshuffle,
    quantize,
    silu_mul_quantize,
    to_dialect,
)
from riffle8.hardware import capabilities
from riffle8.inspection import explain
from riffle8.integrations import enable
from riffle8.integrations.load import load
from riffle8.nn.experts import Experts
from riffle8.nn.linear import Linear
from riffle8.ops.choice import use_backend
from riffle8.ops.input_rule import InputRule
from riffle8.parallel import parallelize
from riffle8.runtime import generate
from riffle8.tensor import PackedTensor

if TYPE_CHECKING:
    from riffle8.integrations.config import Riffle8Config

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Experts",
    "InputRule",
    "Linear",
    "PackedTensor",
    "Riffle8Config",
    "Scheme",
    "add_layernorm_quantize",
    "add_rmsnorm_quantize",
    "capabilities",
    "compare",
    "compute_scale",
    "dequantize_model",
    "enable",
    "explain",
    "from_codes",
    "gelu_quantize",
    "generate",
    "grouped_linear",
    "linear",
    "load",
    "parallelize",
    "preshuffle",
    "quantize",
    "quantize_model",
    "save",
    "silu_mul_quantize",
    "to_dialect",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    if name != "Riffle8Config":
        raise AttributeError(f"module 'riffle8' has no attribute {name!r}")
    from riffle8.integrations.transformers import Riffle8Config  # which imports transformers

    return Riffle8Config
