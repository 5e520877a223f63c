"""A checkpoint's tensors, sorted into 8-bit layers, cache scales and the rest."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from riffle8.checkpoints.files import StoredTensor, list_tensors
from riffle8.checkpoints.formats import read_description
from riffle8.checkpoints.formats.description import Description
from riffle8.checkpoints.stored_layer import StoredLayer, take_layer
from riffle8.formats import FORMATS

# Some carry the name of a linear layer, but all belong to the cache and to attention.
_CACHE_SCALE = re.compile(
    r"\.(([qkv]|kv|prob|prob_output)_(scale|zero_point)"
    r"|([qkv]|qkv)_proj\.(output_(scale|zero_point)|[kv]_bias))$"
)


@dataclass(frozen=True)
class Contents:
    folder: Path
    description: Description | None
    layers: dict[str, StoredLayer]
    cache_scales: list[StoredTensor]
    others: dict[str, StoredTensor]

    def note_cache_scales(self) -> None:
        if self.cache_scales:
            warnings.warn(
                f"{self.folder} has scales for an 8-bit KV cache; they are not used, and the "
                "cache stays in 16 bits",
                stacklevel=3,
            )


def read_contents(folder: Path, tensors: dict[str, StoredTensor] | None = None) -> Contents:
    """`tensors`: the listing of a checkpoint whose weights are not in `folder`."""
    description = read_description(folder)
    others = list_tensors(folder) if tensors is None else dict(tensors)
    if description is None:
        return Contents(folder, None, {}, [], others)

    modules = [name.rpartition(".")[0] for name, each in others.items() if _holds_codes(each)]
    layers = {module: take_layer(module, others) for module in modules}
    cache_scales = [others.pop(name) for name in list(others) if _CACHE_SCALE.search(name)]
    return Contents(folder, description, layers, cache_scales, others)


def _holds_codes(tensor: StoredTensor) -> bool:
    is_weight = tensor.name.endswith(".weight")
    return (is_weight and tensor.dtype in FORMATS) or tensor.name.endswith(".weight_packed")
