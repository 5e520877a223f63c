"""The linear layers that stay in 16 bits, such as the head, on a CPU's faster product."""

from torch import Tensor, nn

from riffle8.formats import HALF_DTYPES
from riffle8.ops.float_linear import float_linear
from riffle8.runtime.stand_in import StandIn, remove_stand_ins


class FloatForward(StandIn):
    """Pickles of whole models name this class."""

    __slots__ = ()
    method = "forward"

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.model
        if type(layer) is not nn.Linear:  # it has been converted since
            return self.original(layer)(input)
        return float_linear(input, layer.weight, layer.bias)


def take_float_layers(model: nn.Module) -> None:
    release_float_layers(model)
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
        if is_plain and layer.weight.dtype in HALF_DTYPES and layer.weight.is_cpu:
            FloatForward.install(layer)


def release_float_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), FloatForward):
            remove_stand_ins(layer, FloatForward)
