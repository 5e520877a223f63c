"""Stopping `save_pretrained`, which knows nothing of scales, before it writes anything."""

import weakref
from typing import Any

from torch import nn

from riffle8.compat.transformers_internals import has_loaded_adapter
from riffle8.convert.kept_layers import is_transformers_model
from riffle8.models.sharded_layers import is_sharded
from riffle8.tensor import PackedTensor


def guard_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        if is_transformers_model(module) and (_has_8_bit_weights(module) or is_sharded(module)):
            vars(module)["save_pretrained"] = SaveGuard(module)


def remove_save_guards(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("save_pretrained"), SaveGuard):
            del vars(module)["save_pretrained"]


class SaveGuard:
    """Pickles of whole models name this class."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the weights after `del model`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is not None and is_sharded(model):
            raise ValueError("the model holds only one rank's share; save it before r8.parallelize")
        saves_adapter_alone = has_loaded_adapter(model)
        if model is None or (_has_8_bit_weights(model) and not saves_adapter_alone):
            raise TypeError(
                "save_pretrained cannot write PackedTensor weights; use r8.save(model, path)"
            )
        return type(model).save_pretrained(model, *args, **kwargs)

    def __reduce__(self) -> tuple:
        return SaveGuard, (self._model(),)  # so that a copy of the model gets a guard of its own


def _has_8_bit_weights(model: nn.Module) -> bool:
    return any(isinstance(parameter, PackedTensor) for parameter in model.parameters())
