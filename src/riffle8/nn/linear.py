"""Linear layers with an 8-bit weight."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.compat.modules import own_parameters
from riffle8.direct_calls import call_directly
from riffle8.formats import FORMATS, dtype_name
from riffle8.functional import multiply
from riffle8.nn.weight_updates import take_stored_weight
from riffle8.ops.arguments import check_float_dtype, check_tensor
from riffle8.tensor import PackedTensor, oriented


class Linear(nn.Linear):
    """`nn.Linear` with a frozen PackedTensor weight `[N, K]`. `r8.preshuffle` it for speed."""

    smoothed = False  # calibration has scaled its inputs, and its weight the other way

    def __init__(self, weight: PackedTensor, bias: Tensor | None = None) -> None:
        if not isinstance(weight, PackedTensor):
            raise TypeError(
                f"weight must be a PackedTensor, got {type(weight).__name__}; "
                "make one with r8.preshuffle(r8.quantize(weight))"
            )
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [N, K], got {tuple(weight.shape)}")
        if bias is not None:
            check_float_dtype("bias's dtype", check_tensor("bias", bias).dtype)
            if bias.shape != weight.shape[:1] or bias.device != weight.device:
                raise ValueError(
                    f"bias must have shape {tuple(weight.shape[:1])} on {weight.device}, "
                    f"got {tuple(bias.shape)} on {bias.device}"
                )
        nn.Module.__init__(self)  # nn.Linear's own would allocate a float weight
        self.out_features, self.in_features = weight.shape
        self.weight = as_parameter(weight)
        self.register_parameter("bias", None if bias is None else as_parameter(bias))

    def forward(self, input: Tensor) -> Tensor:
        # As attributes, they would first be looked for in vain, which takes a microsecond.
        own = own_parameters(self)
        weight = own["weight"] if "weight" in own else self.weight  # noqa: SIM401
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if type(weight) is not PackedTensor:  # someone has put a plain tensor back
            return super().forward(input)
        output = call_directly(input, weight, bias)
        return multiply(input, oriented(weight), bias) if output is None else output

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, weight, errors = f"{prefix}weight", self.weight, rest[-1]
        new = state_dict.get(key)
        if isinstance(weight, PackedTensor) and isinstance(new, Tensor):
            if new.dtype in FORMATS:
                try:
                    state_dict[key] = take_stored_weight(state_dict, prefix, weight)
                except ValueError as error:
                    errors.append(str(error))
                    return
            elif self.smoothed and not isinstance(new, PackedTensor) and _is_static(weight):
                warnings.warn(
                    "static input scales were calibrated for smoothed weights, and do not fit "
                    "the float ones that replace them; quantize the new weights with calibration",
                    stacklevel=1,
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, PackedTensor):
            return super().extra_repr()
        codes, layout = dtype_name(self.weight.packed.dtype), self.weight.layout_name
        text = f"{super().extra_repr()}, codes={codes}, block={self.weight.block}, layout={layout}"
        return f"{text}, rotation={self.weight.rotation}" if self.weight.rotation else text


class TransposedLinear(Linear):
    """A converted transformers `Conv1D`, whose weight is `[K, N]`: the free transposed view."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if type(weight) is not PackedTensor:
            return torch.nn.functional.linear(input, weight.T, self.bias)
        return multiply(input, oriented(weight, transpose=True), self.bias)


@functools.cache
def converted_class_of(own_class: type[nn.Module]) -> type[nn.Module]:
    """What an `nn.Linear` becomes. A subclass keeps its methods, on top of those of `Linear`."""
    if own_class is nn.Linear:
        return Linear
    if issubclass(own_class, Linear):
        return own_class

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not converted:
            return own_class.__reduce_ex__(self, protocol)
        return new_converted_layer, (own_class,), self.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce, "float_class": own_class}
    converted = type(own_class.__name__, (own_class, Linear), members)
    return converted


def new_converted_layer(own_class: type) -> nn.Module:
    """Pickles name this function, so it keeps its name and module for good."""
    return object.__new__(converted_class_of(own_class))


def float_class_of(converted: type) -> type:
    """The class that a layer had. A user's subclass of `Linear` stays, and runs a plain weight."""
    if converted is TransposedLinear:
        from transformers.pytorch_utils import Conv1D

        return Conv1D
    return nn.Linear if converted is Linear else vars(converted).get("float_class", converted)


def _is_static(weight: PackedTensor) -> bool:
    return weight.inputs is not None and weight.inputs.scale is not None


def as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
