"""Refusing a configuration that the files cannot mean, before it takes time or memory."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import StoredTensor
from riffle8.convert.expert_weights import holds_experts

_COUNT = re.compile(r"(^|_)(layers?|blocks|depth|experts)$")
_EPSILON = re.compile(r"norm_eps(ilon)?$")
_MOST_LAYERS = 2**14  # or experts; far more than any model has
_MOST_UNNAMED_LABELS = 2**16  # transformers makes up a name for each
# Below these bounds a model is cheap to build, and matching then names the very tensor.
_FEW_PARAMETERS, _FEW_ELEMENTS = 2**11, 2**27


def check_fields(fields: dict[str, Any], file: Path) -> None:
    """Values that transformers takes without a word, and then hangs on or turns into NaN."""
    for path, key, value in _leaves(fields):
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            continue
        if _COUNT.search(key) and value > _MOST_LAYERS:
            raise CheckpointError(f"{file} gives {path} as {value}, which no model has")
        if key == "num_hidden_layers" and value < 0:
            raise CheckpointError(f"{file} gives {path} as {value}; it must be 0 or more")
        if key == "num_labels" and value > max(_MOST_UNNAMED_LABELS, _named_labels(fields)):
            raise CheckpointError(f"{file} gives {path} as {value}, but id2label names fewer")
        if _EPSILON.search(key) and not 0 <= value < math.inf:
            raise CheckpointError(f"{file} gives {path} as {value}; it must be 0 or more")
        if key == "rope_theta" and not value > 0:
            raise CheckpointError(f"{file} gives {path} as {value}; it must be positive")
    for key, kind in (("architectures", list), ("auto_map", dict)):
        if not isinstance(fields.get(key) or kind(), kind):
            raise CheckpointError(
                f"{file} gives {key} as {fields[key]!r}, not as a {kind.__name__}"
            )


def _related_types(kind: type) -> set[str | None]:
    """Its own model type, its bases', and that of the classes which transformers lends it."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    lent = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    kinds = (*kind.mro(), getattr(lent, "config_class", None))
    return {getattr(each, "model_type", None) for each in kinds}


def check_built(model: Any, file: Path) -> None:
    """What shows only in the model that the configuration gives."""
    config, own_type = model.config, getattr(type(model).config_class, "model_type", None)
    if own_type and own_type not in _related_types(type(config)):
        warnings.warn(
            f"{file} names a {type(model).__name__}, which is built, but transformers would go by "
            f"its model_type {config.model_type!r}; the two may give other results",
            stacklevel=4,
        )
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and not buffer.is_meta and not buffer.isfinite().all():
            raise CheckpointError(f"the rotary parameters in {file} make {name} infinite or NaN")
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    layers = [each for each in model.modules() if holds_experts(each)]
    most = max((getattr(each, "num_experts", math.inf) for each in layers), default=math.inf)
    if layers and isinstance(chosen, int) and not 0 < chosen <= most:
        raise CheckpointError(f"{file} gives num_experts_per_tok as {chosen}, of {most} experts")


def invalid_config(fields: dict[str, Any], file: Path, error: Exception) -> CheckpointError:
    """For an error that transformers met, with the fields that may have caused it."""
    leaves = list(_leaves(fields))
    if isinstance(error, KeyError):
        suspects = [(path, value) for path, _, value in leaves if (value,) == error.args]
    else:
        sizes = (each for each in leaves if type(each[2]) is int and _is_size(each[1]))
        suspects = [(path, value) for path, _, value in sizes if value < 1]
    named = ", ".join(f"{path} is {value!r}" for path, value in suspects)
    cause = f"{type(error).__name__}: {error}"
    return CheckpointError(f"{file} is not valid: {f'{named} ({cause})' if named else cause}")


@dataclass
class SizeBound:
    """Counts a model's tensors as they are made, and stops it once it outgrows the files."""

    file: Path
    stored: Sequence[StoredTensor]
    _made: int = 0

    def __post_init__(self) -> None:
        self._elements = sum(each.nbytes for each in self.stored)  # none is under a byte

    def count_parameter(self, owner: str, tensor: Tensor) -> None:
        self._made += 1
        if self._made > 4 * len(self.stored) + _FEW_PARAMETERS:
            raise CheckpointError(
                f"{self.file} describes a model of over {self._made - 1} tensors, but the files "
                f"hold {len(self.stored)}; is its number of layers or experts wrong?"
            )
        self.check_size(owner, tensor)

    def check_size(self, owner: str, tensor: Tensor) -> None:
        if tensor.numel() > max(self._elements, _FEW_ELEMENTS):
            raise CheckpointError(
                f"{self.file} gives {owner} the shape {tuple(tensor.shape)}, which is more than "
                "all of the files hold"
            )


def _named_labels(fields: dict[str, Any]) -> int:
    return len(labels) if isinstance(labels := fields.get("id2label"), dict) else 0


def _is_size(key: str) -> bool:
    return key.endswith(("_size", "_dim", "_heads", "_head", "_experts", "_embeddings"))


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each value at any depth, with its whole path and its own key."""
    for key, value in fields.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", key, value
        elif key != "label2id":  # whose keys are the user's words
            yield from _leaves(value, f"{prefix}{key}.")
