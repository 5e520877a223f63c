"""The tables inside an `nn.Module`: its own members, and the hooks around its `forward`."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, in which a parameter that was registered as None has a place too."""
    return module._parameters


def with_parameters(module: nn.Module, parameters: dict[str, Tensor | None]) -> nn.Module:
    """A shallow copy of the module, which has these parameters in place of its own."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=parameters)
    return twin


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def bare_copy(module: nn.Module) -> Any:
    """With the same members in tables of its own, but no hook and no replaced method."""
    copy, empty = object.__new__(type(module)), vars(nn.Module())
    own = {
        name: value
        for name, value in vars(module).items()
        if not callable(getattr(type(module), name, None))
    }
    vars(copy).update(own | empty, training=module.training)
    for table in (own_parameters, own_buffers, own_children):
        table(copy).update(table(module))
    return copy


def global_hook_tables() -> tuple[dict, ...]:
    return torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks


def hook_tables(module: nn.Module) -> tuple[dict, ...]:
    return module._forward_hooks, module._forward_pre_hooks


def has_hook(module: nn.Module) -> bool:
    """transformers' recording hooks do not count: they stay for good, and act only when asked."""
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for table in hook_tables(module)
        for hook in table.values()
    )
