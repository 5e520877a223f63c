"""Objects that take the place of a model's methods, as attributes of that one model.

Its class, its modules and its `state_dict()` stay as they are.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import nn


class StandIn:
    """A copy or a pickle of the model gets a new one, with nothing that this one has prepared."""

    # With a `__dict__`, `functools.wraps` would copy a stand-in's workings into its wrapper.
    __slots__ = ("_attributes", "_class", "_model")
    method: ClassVar[str]
    serves_steps: ClassVar[bool] = False  # it can run a captured decoding step

    def __init__(self, model: nn.Module) -> None:
        self._class: Any = type(model)
        self._attributes = vars(model)
        # A cycle would keep the weights after `del model`, so this one is cut when the model goes.
        self._model = weakref.ref(model, functools.partial(self._attributes.pop, self.method))

    @classmethod
    def install(cls, model: nn.Module) -> None:
        """Unless someone else stands there already."""
        for kind in (cls, _Conversion, _Copying):
            vars(model).setdefault(kind.method, kind(model))

    @property
    def model(self) -> Any:
        """In `load(name).generate(...)`, the model is gone before the call. An heir serves then."""
        model = self._model()
        if model is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
        elif type(model) is not self._class:
            self._class = type(model)
            self.forget()
        return model

    def original(self, model: nn.Module) -> Any:
        return MethodType(getattr(type(model), self.method), model)

    def forget(self) -> None:
        """Let go of everything that holds the model's weights or their addresses."""

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers chooses a model's inputs by it."""
        return inspect.signature(self.original(self.model))

    def __reduce__(self) -> tuple:
        return type(self), (self.model,)


class _Conversion(StandIn):
    """`to`, `cpu` and `half` pass through here, and should free the old weights at once."""

    method = "_apply"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for each in list(vars(self.model).values()):
            if isinstance(each, StandIn):
                each.forget()
        return self.original(self.model)(*args, **kwargs)


class _Copying(StandIn):
    """Without it, a shallow copy would share the stand-ins, and they would run the original."""

    method = "__reduce_ex__"

    def __call__(self, protocol: int) -> Any:
        model = self.model
        make, arguments, state, *rest = self.original(model)(protocol)
        own = {each.method: type(each) for each in stand_ins(model)}
        state = {name: value for name, value in state.items() if name not in own}
        return with_stand_ins, (make, arguments, list(own.values())), state, *rest


def with_stand_ins(make: Callable, arguments: tuple, kinds: list[type[StandIn]]) -> nn.Module:
    """Pickles name this function and those classes, so they keep their names and modules."""
    model = make(*arguments)
    vars(model).update({kind.method: kind(model) for kind in kinds})
    return model


def stand_ins(model: nn.Module) -> list[StandIn]:
    """Those that are in their places. Whoever wraps one may keep it under another name."""
    attributes = vars(model).items()
    return [each for name, each in attributes if isinstance(each, StandIn) and name == each.method]


def remove_stand_ins(model: nn.Module, *kinds: type[StandIn]) -> None:
    """Those of exactly these kinds."""
    for each in stand_ins(model):
        if type(each) in kinds:
            del vars(model)[each.method]
    if all(type(each) in (_Conversion, _Copying) for each in stand_ins(model)):
        for each in stand_ins(model):
            del vars(model)[each.method]
