"""The one check: whether anything has changed that a fused stack or a captured step relies on."""

import inspect
import operator
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from riffle8.compat.modules import (
    global_hook_tables,
    has_hook,
    hook_tables,
    own_buffers,
    own_children,
    own_parameters,
)
from riffle8.compat.transformers_internals import (
    CHANGED_BY_GENERATE,
    attention_functions,
    unwrapped,
)
from riffle8.ops.choice import first_backend
from riffle8.runtime.stand_in import StandIn
from riffle8.tensor import PackedTensor, storage_of

_STOCK = ("torch", "transformers", "kernels", "math", "riffle8")


class Watch:
    """Over a model's attributes, modules, hooks, parameters, configuration and code.

    Values that are written in place need no watching, as kernels read the same memory. The watch
    holds everything that it has seen, so no address is reused, but not the model itself.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        classes = {type(each) for each in modules}
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        # Only whole models and their configurations have attributes that do not count.
        owners = [*configs.values(), *(each for each in modules if hasattr(each, "post_init"))]
        tables: list[Any] = [*global_hook_tables(), *attention_functions()]
        tables += (vars(each) for each in modules if not hasattr(each, "post_init"))
        tables += map(
            vars, {*classes, *(sys.modules.get(each.__module__, each) for each in classes)}
        )
        for each in modules:
            tables += (own_children(each), own_parameters(each), own_buffers(each))
            tables += hook_tables(each)
        self._views = [table.values() for table in tables]  # these stay live
        self._views += _settings_in([*modules, *configs.values()])
        self._owned = [vars(each).items() for each in owners]
        self._members = modules[1:]

        tensors = [*model.parameters(), *model.buffers()]
        self._packed = [each for each in tensors if isinstance(each, PackedTensor)]
        self._plain = [each for each in tensors if type(each) in (Tensor, nn.Parameter)]
        # Merged projections share one static input scale, but only while theirs are equal.
        rules = (storage_of(each) for each in self._packed)
        numbers = chain.from_iterable((each.input_scale, each.input_zero_point) for each in rules)
        self._static = [each for each in numbers if each is not None and not each.is_inference()]
        self._objects, self._numbers = self._current_objects(), self._current_numbers()

    def holds(self) -> bool:
        objects = self._current_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._current_numbers() == self._numbers
        )

    def _current_objects(self) -> list[Any]:
        return [
            *chain.from_iterable(self._views),
            *[
                value
                for name, value in chain.from_iterable(self._owned)
                if name not in CHANGED_BY_GENERATE and not isinstance(value, StandIn)
            ],
            *map(type, self._members),
            *map(operator.attrgetter("_packed"), self._packed),
            *map(operator.attrgetter("_spec"), self._packed),
        ]

    def _current_numbers(self) -> list[object]:
        return [
            first_backend.get(),
            *map(Tensor.data_ptr, self._plain),
            *map(operator.attrgetter("_version"), self._static),
        ]


def _settings_in(owners: list[Any]) -> Iterator[Any]:
    """Live views of the lists and dictionaries that they hold, such as an adapter's scaling."""
    empty = vars(nn.Module())
    for name, value in chain.from_iterable(vars(each).items() for each in owners):
        if type(value) in (list, dict) and name not in empty:
            yield value.values() if isinstance(value, dict) else value


def why_not_stock(module: nn.Module, also: tuple[str, ...] = ()) -> str | None:
    """Why calling `module` may do more than its library wrote. Its children do not count."""
    if has_hook(module):
        return "has a hook"
    forward = vars(module).get("forward")
    if forward is not None and not isinstance(forward, StandIn):
        return "has had its forward replaced"
    if name := next((each for each in _methods_called(type(module)) if each in vars(module)), None):
        return f"has had its {name} replaced"
    return foreign_code(module, also)


def first_not_stock(model: nn.Module, also: tuple[str, ...] = ()) -> str | None:
    """The name of a module within `model` that is not stock, and the reason."""
    for name, module in model.named_modules():
        if module is not model and (reason := why_not_stock(module, also)):
            return f"{name} {reason}"
    return None


def foreign_code(module: nn.Module, also: tuple[str, ...] = ()) -> str | None:
    """What its class runs that is not from torch, transformers or one of these packages."""
    own_class = type(module).__name__, type(module).__module__
    return _first_foreign([own_class], also) or foreign_forward(module, also)


def foreign_forward(module: nn.Module, also: tuple[str, ...] = ()) -> str | None:
    """The same, where a subclass that only inherits its `forward` does not count."""
    kind, seen = type(module), set[str]()
    methods = (getattr(kind, name) for name in ("forward", *_methods_called(kind)))
    return _first_foreign(chain.from_iterable(_code_of(each, seen) for each in methods), also)


def _methods_called(kind: Any) -> list[str]:
    """By a `forward` of transformers', such as BERT's `feed_forward_chunk`."""
    forward = unwrapped(kind.forward)
    if not _is_model_code(forward):
        return []
    names = forward.__code__.co_names
    return [
        each for each in names if each != "forward" and inspect.isfunction(vars(kind).get(each))
    ]


def _is_model_code(function: Any) -> bool:
    return inspect.isfunction(function) and function.__module__.startswith("transformers.models.")


def _first_foreign(code: Iterable[tuple[str, str]], also: tuple[str, ...]) -> str | None:
    for name, origin in code:
        if origin.partition(".")[0] not in (*_STOCK, *also):
            return f"runs {name} from {origin}"
    return None


def _code_of(function: Any, seen: set[str]) -> Iterator[tuple[str, str]]:
    """It, and the functions that it names in transformers' source, with where each was written."""
    # A wrapper may carry the name and the module of what it wraps, but not its globals.
    origin = getattr(function, "__globals__", {}).get("__name__") or str(
        getattr(function, "__module__", None)
    )
    yield getattr(function, "__name__", type(function).__name__), origin
    function = unwrapped(function)
    if _is_model_code(function):
        for name in set(function.__code__.co_names) - seen:
            seen.add(name)
            named = function.__globals__.get(name)
            if callable(named) and not isinstance(named, type):
                yield from _code_of(named, seen)
