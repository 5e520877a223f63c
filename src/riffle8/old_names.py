"""The modules that released pickles name, and that have since moved or gone."""

import sys
import threading
from types import ModuleType

from torch import nn

from riffle8.convert.own_methods import SavePretrained
from riffle8.convert.scheme import Scheme
from riffle8.models.fusion import install_stand_ins

_unpickled = threading.local()


def _new_fused_layer(unfused_class: type) -> object:
    _unpickled.fused_layer = True
    return object.__new__(unfused_class)


def _save_guard(model: nn.Module) -> SavePretrained:
    """Each of transformers' models has one, which is read after its layers."""
    install_stand_ins(model, fuses=vars(_unpickled).pop("fused_layer", False))
    return SavePretrained(model)


_MEMBERS: dict[str, dict[str, object]] = {
    "riffle8.nn.fusion": {},
    "riffle8.nn.fusion.layer": {"new_fused_layer": _new_fused_layer},
    "riffle8.nn.save_guard": {"SaveGuard": _save_guard},
    "riffle8.nn.scheme": {"Scheme": Scheme},
}

for _name, _members in _MEMBERS.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members, __path__=[])
