"""Putting a plan in the place of a decoder layer's `forward`, for as long as the plan holds.

The layer's class becomes a subclass of the same name. Its modules, parameters and hooks stay as
they are. Plans are kept outside it, and made anew whenever anything in the layer has changed.
"""

import contextlib
import functools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.models.fusion.plan import Plan, counting_versions
from riffle8.models.fusion.probe import NotFusableError, parameters_of
from riffle8.models.fusion.recognize import LayerForm, recognize_layer
from riffle8.models.fusion.watch import Watch


@dataclass(frozen=True)
class _State:
    plan: Plan | None
    report: str
    watch: Watch
    argument_names: tuple[str, ...]


_states: weakref.WeakKeyDictionary[nn.Module, _State] = weakref.WeakKeyDictionary()
_planning = threading.RLock()
_NOT_ASKED = "fusion was not asked for"


class FusedLayer(nn.Module):
    unfused_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = None if torch.compiler.is_compiling() else _current_state(self)
        if state is not None and state.plan is not None and len(args) <= len(state.argument_names):
            arguments = dict(zip(state.argument_names, args, strict=False), **kwargs)
            x = arguments.pop(state.argument_names[0], None)
            if isinstance(x, Tensor) and state.plan.accepts(x, arguments):
                return state.plan(x, arguments)
        return self.unfused_class.forward(self, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        _states.pop(self, None)  # a plan would keep the old weights' memory
        super()._apply(*args, **kwargs)
        _current_state(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return new_fused_layer, (self.unfused_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Where a child refers back to the layer, it is not whole yet. The first call plans then.
        with contextlib.suppress(AttributeError):
            _current_state(self)


def new_fused_layer(unfused_class: Any) -> nn.Module:
    """Pickled models name this function, so it keeps its name and module for good."""
    return object.__new__(_fused_class(unfused_class))


@functools.cache
def _fused_class(unfused_class: type[nn.Module]) -> type[FusedLayer]:
    # transformers finds its layers by the name of their class.
    members = {"unfused_class": unfused_class, "__module__": __name__}
    return type(unfused_class.__name__, (FusedLayer, unfused_class), members)


def fuse_layer(layer: nn.Module) -> None:
    if isinstance(layer, FusedLayer):
        _current_state(layer)
    elif isinstance(form := _form_or_reason(layer), LayerForm):
        unfused_class: Any = type(layer)
        layer.__class__ = _fused_class(unfused_class)
        _current_state(layer, form)


def describe_layer(layer: nn.Module) -> str:
    if not isinstance(layer, FusedLayer):
        reason = _form_or_reason(layer)
        return f"not fused, because {reason if isinstance(reason, str) else _NOT_ASKED}"
    state = _current_state(layer)
    return "not fused while a graph is being captured" if state is None else state.report


def _form_or_reason(layer: nn.Module) -> LayerForm | str:
    try:
        with counting_versions(), torch.no_grad():
            return recognize_layer(layer)
    except NotFusableError as reason:
        return str(reason)


def _current_state(layer: nn.Module, form: LayerForm | None = None) -> _State | None:
    """`form` saves probing the layer, if that has just been done."""
    state = _states.get(layer)
    if state is not None and state.watch.holds():
        return state
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None  # moving weights would only be recorded, not done
    with _planning, counting_versions(), torch.no_grad():
        try:
            plan = Plan(layer, form or recognize_layer(layer))
            report = "\n".join(plan.report)
        except NotFusableError as reason:
            plan, report = None, f"not fused, because {reason}"
        state = _states[layer] = _State(plan, report, Watch(layer), tuple(parameters_of(layer)))
    return state
