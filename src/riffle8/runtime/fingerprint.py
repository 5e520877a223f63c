"""What a captured graph has fixed about a model: if any of it changes, the graph is stale."""

from torch import Tensor, nn

from riffle8.compat.modules import global_hook_tables, has_hook
from riffle8.models.fusion.layer import describe_layer
from riffle8.ops.choice import first_backend
from riffle8.tensor import PackedTensor, storage_of

_SCALARS = (bool, int, float, str)


def fingerprint(model: nn.Module) -> list[object]:
    """Addresses, not values: weights that are updated in place reach the graph by themselves."""
    marks: list[object] = [
        first_backend.get(),
        getattr(model.config, "_attn_implementation", None),
    ]
    for module in model.modules():
        marks.append(type(module))
        if hasattr(module, "unfused_class"):
            marks.append(describe_layer(module))
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers"):
                marks.extend(_tensor_mark(tensor) for tensor in value.values())
            elif isinstance(value, Tensor):
                marks.append(_tensor_mark(value))
            elif isinstance(value, _SCALARS):
                marks.append(value)
            elif type(value) in (list, dict) and value:  # an adapter's names and scaling
                items = value.values() if isinstance(value, dict) else value
                marks.extend(item for item in items if isinstance(item, _SCALARS))
            elif name == "forward" and module is not model:
                marks.append(id(value))
    return marks


def _tensor_mark(tensor: Tensor | None) -> object:
    if isinstance(tensor, PackedTensor):
        return tuple(
            _tensor_mark(part) if isinstance(part, Tensor) else part for part in storage_of(tensor)
        )
    return None if tensor is None else (tensor.data_ptr(), tensor.dtype, tensor.shape)


def hooked_module(model: nn.Module) -> str | None:
    """The name of a module with a forward hook, which a replayed graph would not call."""
    if any(global_hook_tables()):
        return "every module"
    for name, module in model.named_modules():
        if module is not model and (has_hook(module) or hasattr(module, "_hf_hook")):
            return name
    return None
