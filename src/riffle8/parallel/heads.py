"""Sharing attention among ranks, which takes whole heads."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn

from riffle8.ops.ranks import Ranks


@dataclass(frozen=True)
class HeadShare:
    queries: int  # how many this rank has
    keys: range  # which it has
    all_keys: int

    @staticmethod
    def of(name: str, module: Any, ranks: Ranks) -> "HeadShare | None":
        """None if `module` is not attention. Too few key heads are repeated on several ranks."""
        output = _first(module, "o_proj", "out_proj", "dense")
        size = _first(module, "v_head_dim", "head_dim", "head_size")
        if not (isinstance(output, nn.Linear) and isinstance(size, int)):
            return None
        heads = output.in_features // size
        queries = len(ranks.even_share(heads, f"the {heads} attention heads of {name}"))
        keys = heads // getattr(module, "num_key_value_groups", 1)
        if ranks.count % keys == 0:
            own = ranks.rank * keys // ranks.count
            return HeadShare(queries, range(own, own + 1), keys)
        return HeadShare(
            queries, ranks.even_share(keys, f"the {keys} key-value heads of {name}"), keys
        )

    def key_rows(self, size: int) -> range:
        """This rank's outputs of a projection to all the key heads, or all the value heads."""
        head = size // self.all_keys
        return range(self.keys.start * head, self.keys.stop * head)

    def attributes(self, module: Any, *, is_merged: bool) -> dict[str, Any]:
        """What attention must be told. It finds the rest from the shapes of its inputs."""
        told: dict[str, Any] = {"num_key_value_groups": self.queries // len(self.keys)}
        if is_merged:
            told["num_key_value_heads"] = len(self.keys)
            told["config"] = _OwnHeads(module.config, self.queries)
        return {name: value for name, value in told.items() if hasattr(module, name)}


def _first(module: nn.Module, *names: str) -> Any:
    found = (getattr(module, name, None) for name in names)
    return next((each for each in found if each is not None), None)


class _OwnHeads:
    """The model's configuration, as attention that slices a merged projection by it must see it."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)

    def __copy__(self) -> Any:
        config = copy.copy(self._config)
        vars(config)["num_attention_heads"] = self.num_attention_heads
        return config
