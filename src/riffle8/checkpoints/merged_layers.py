"""The layers that vLLM and SGLang multiply as one, and so read only if they share a scheme."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
EXPERT_LAYER = re.compile(r"(?P<experts>.*\.experts)\.\d+\..*")


def differing_layers(schemes: Mapping[str, Hashable]) -> list[str]:
    """Of linear layers by name, those that are merged with one of another scheme."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in schemes:
        groups[_merged_as(name)].append(name)
    mixed = (names for names in groups.values() if len({schemes[each] for each in names}) > 1)
    return [name for names in mixed for name in names]


def precedes_another(name: str) -> bool:
    """Whether another layer's rows follow this one's in a merged weight."""
    return any(name.rpartition(".")[2] in siblings[:-1] for siblings in _SIBLINGS)


def _merged_as(name: str) -> tuple[str, ...]:
    if expert := EXPERT_LAYER.fullmatch(name):
        return (expert["experts"],)
    parent, _, own = name.rpartition(".")
    return next(((parent, *siblings) for siblings in _SIBLINGS if own in siblings), (name,))
