"""Noticing, in a few microseconds, that anything about a layer has changed."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from riffle8.tensor import PackedTensor

_TABLES = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
# On a GPU, `generate` switches this back and forth in every call. No plan depends on it.
_UNWATCHED = "_experts_implementation_internal"


def plain_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [each for each in layer.parameters() if not isinstance(each, PackedTensor)]


class Watch:
    """Over a layer's attributes, children, hooks, parameters, code and configuration.

    Values that are written in place need no watching, as fused kernels read the same memory. The
    watch holds no reference to the layer itself, which can therefore key a weak dictionary.
    """

    def __init__(self, layer: nn.Module) -> None:
        modules = list(layer.modules())
        configs = {id(each.config): each.config for each in modules if hasattr(each, "config")}
        tables: list[dict] = [
            torch_module._global_forward_hooks,
            torch_module._global_forward_pre_hooks,
        ]
        tables += map(vars, modules)
        tables += (getattr(each, name) for each in modules for name in _TABLES)
        self._views = [table.values() for table in tables]  # these stay live
        self._settings = [vars(each).items() for each in configs.values()]
        self._members = modules[1:]
        self._classes = [getattr(type(layer), "unfused_class", type(layer))]
        self._weights = [each for each in layer.parameters() if isinstance(each, PackedTensor)]
        self._plain = plain_parameters(layer)
        # Merged projections share one static input scale, but only while theirs are equal.
        numbers = chain.from_iterable((w._input_scale, w._input_zero_point) for w in self._weights)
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
        classes: Iterable[Any] = chain(self._classes, map(type, self._members))
        return [
            *chain.from_iterable(self._views),
            *[value for items in self._settings for name, value in items if name != _UNWATCHED],
            *map(operator.attrgetter("forward"), classes),
            *map(operator.attrgetter("_packed"), self._weights),
            *map(operator.attrgetter("_spec"), self._weights),
        ]

    def _current_numbers(self) -> list[int]:
        return [
            *map(Tensor.data_ptr, self._plain),
            *map(operator.attrgetter("_version"), self._static),
        ]
