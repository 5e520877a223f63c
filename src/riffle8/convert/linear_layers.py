"""Telling which modules are linear layers that an 8-bit weight can serve."""

import torch
from torch import nn

from riffle8.compat.modules import own_parameters, with_parameters
from riffle8.tensor import PackedTensor


def is_conv1d(module: nn.Module) -> bool:
    # By name, so that models from elsewhere do not import transformers.
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_convertible(module: nn.Module) -> bool:
    if not (isinstance(module, nn.Linear) or is_conv1d(module)):
        return False
    weight = own_parameters(module).get("weight")
    if weight is None or isinstance(weight, PackedTensor) or hasattr(module, "parametrizations"):
        return False
    is_matrix = nn.parameter.is_lazy(weight) or (weight.dim() == 2 and weight.numel() > 0)
    has_own_forward = type(module).forward is not nn.Linear.forward and not is_conv1d(module)
    return is_matrix and (not has_own_forward or _computes_a_plain_product(module))


def _computes_a_plain_product(layer: nn.Module) -> bool:
    """Tries a subclass's `forward` on a small stand-in, since the layer may hold no values yet."""
    tensors = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if not tensors <= {"weight", "bias"} or type(layer.weight) is not nn.Parameter:
        return False
    numbers = torch.arange(-40.0, 40.0, dtype=torch.float32, device="cpu")
    x, weight, bias = numbers[::2].view(1, 5, 8), numbers[:48].view(6, 8), numbers[-6:]
    parameters = {"weight": weight, "bias": bias if "bias" in tensors else None}
    stand_in = with_parameters(layer, parameters)
    vars(stand_in).update(in_features=8, out_features=6, training=False)
    try:
        y = type(layer).forward(stand_in, x.clone())
        return torch.equal(y, nn.functional.linear(x, weight, parameters["bias"]))
    except Exception:  # a subclass may take or give anything
        return False
