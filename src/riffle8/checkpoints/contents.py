"""A checkpoint's tensors, sorted into 8-bit layers, cache scales and the rest."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from riffle8.checkpoints.errors import CheckpointError, first_names
from riffle8.checkpoints.files import (
    ADAPTER_CONFIG,
    INDEX,
    WEIGHTS,
    StoredTensor,
    list_tensors,
)
from riffle8.checkpoints.formats import read_description
from riffle8.checkpoints.formats.description import Description
from riffle8.checkpoints.stored_layer import StoredLayer, take_layer
from riffle8.convert.scheme import Scheme
from riffle8.formats import FLOAT_DTYPES, FORMATS

# Some carry the name of a linear layer, but all belong to the cache and to attention.
_CACHE_SCALE = re.compile(
    r"\.(([qkv]|kv|prob|prob_output)_(scale|zero_point)"
    r"|([qkv]|qkv)_proj\.(output_(scale|zero_point)|[kv]_bias)"
    r"|([qkv]|kv)_fake_quantizer\.qscale_act)$"
)


@dataclass(frozen=True)
class Contents:
    folder: Path
    description: Description | None
    layers: dict[str, StoredLayer]
    cache_scales: list[StoredTensor]
    others: dict[str, StoredTensor]

    @property
    def tensors(self) -> list[StoredTensor]:
        """All but the scales."""
        return [*self.others.values(), *(each.codes for each in self.layers.values())]

    def scheme_of(self, layer: StoredLayer, aliases: Sequence[str] = ()) -> Scheme:
        assert self.description is not None
        return layer.scheme(self.description, aliases)

    def check_complete(self, missing: list[str], advice: str = "") -> None:
        if missing:
            raise CheckpointError(f"{self.folder} lacks the tensor {first_names(missing)}{advice}")

    def check_is_float(self, stored: StoredTensor) -> None:
        if stored.dtype in FLOAT_DTYPES:
            return
        if self.description is None:
            raise CheckpointError(
                f"{stored} is {stored.dtype_code}, but the configuration describes no quantization"
            )
        if stored.dtype in FORMATS:
            raise not_a_layers_weight(stored)
        raise CheckpointError(f"{stored} is {stored.dtype_code}, neither float nor an 8-bit format")

    def note_what_is_not_applied(self, *, adapter: bool = True) -> None:
        """adapter: False where transformers applies one that lies beside the weights."""
        if adapter and (self.folder / ADAPTER_CONFIG).is_file():
            warnings.warn(
                f"{self.folder} also holds an adapter, which is not applied; load it with peft",
                stacklevel=3,
            )
        is_read = any(each.file.name == WEIGHTS for each in self.tensors)
        has_both = all((self.folder / each).is_file() for each in (WEIGHTS, INDEX))
        if has_both and not is_read:
            warnings.warn(
                f"{self.folder / WEIGHTS} is not read, since {INDEX} lists other files; "
                "transformers would read it in their place",
                stacklevel=3,
            )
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

    codes = [name for name, each in others.items() if _holds_codes(each)]
    layers = {layer.name: layer for layer in (take_layer(name, others) for name in codes)}
    cache_scales = [others.pop(name) for name in list(others) if _CACHE_SCALE.search(name)]
    return Contents(folder, description, layers, cache_scales, others)


def check_shape(stored: StoredTensor, shape: tuple[int, ...], expected: Sequence[int]) -> None:
    if shape != tuple(expected):
        raise CheckpointError(f"{stored} has shape {shape}, not {tuple(expected)}")


def not_a_layers_weight(stored: StoredTensor) -> CheckpointError:
    return CheckpointError(
        f"{stored} is 8-bit, but the model does not hold it as the weight of a linear layer or "
        "of experts"
    )


def _holds_codes(tensor: StoredTensor) -> bool:
    is_weight = tensor.name.endswith(".weight") or (
        tensor.name.endswith("_proj") and len(tensor.shape) == 3
    )
    return (is_weight and tensor.dtype in FORMATS) or tensor.name.endswith(".weight_packed")
