"""The modules that released pickles name, and that have since moved or gone."""

import sys
from types import ModuleType

from riffle8.convert.save_guard import SaveGuard
from riffle8.convert.scheme import Scheme


def _new_fused_layer(unfused_class: type) -> object:
    from riffle8.models.fusion.layer import new_fused_layer  # imports transformers

    return new_fused_layer(unfused_class)


_MEMBERS: dict[str, dict[str, object]] = {
    "riffle8.nn.fusion": {},
    "riffle8.nn.fusion.layer": {"new_fused_layer": _new_fused_layer},
    "riffle8.nn.save_guard": {"SaveGuard": SaveGuard},
    "riffle8.nn.scheme": {"Scheme": Scheme},
}

for _name, _members in _MEMBERS.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members, __path__=[])
