"""The stored tensors that a model has no place for: passed over for a reason, or reported."""

import logging
import re
import warnings
from collections import defaultdict
from typing import Any

from riffle8.checkpoints.contents import Contents
from riffle8.checkpoints.errors import CheckpointError, first_names
from riffle8.checkpoints.files import CONFIG, StoredTensor
from riffle8.compat.transformers_internals import spare_tensor_patterns
from riffle8.formats import FORMATS

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp[._]")
_OLD_BUFFER = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|causal_mask|_float_tensor|(en|de)coder\.version)$"
)
_QUANTIZATION_TENSOR = re.compile(
    r"_quantizer\.|\.(qweight|qzeros|g_idx|pre_quant_scale|qscale_\w+"
    r"|(weight|input|output|activation|bias)_(global_)?(scale|zero_point|g_idx|shape)\w*)$"
)


def account_for(tensors: list[StoredTensor], model: Any, contents: Contents) -> list[str]:
    """The names of those that have no reason to be passed over. Raises for one that is 8-bit."""
    reason_for, by_reason = _Reasons(model), defaultdict(list)
    for stored in tensors:
        if (reason := reason_for(stored.name)) is None:
            _check_changes_no_weight(stored, contents)
        by_reason[reason].append(stored.name)
    unused = by_reason.pop(None, [])
    for reason, names in by_reason.items():
        logging.getLogger("riffle8").info("passed over %s: %s", first_names(names), reason)
    return unused


def warn_of_unused(names: list[str], model: Any, contents: Contents) -> None:
    if names:
        warnings.warn(
            f"{contents.folder} holds {first_names(names, 3)}, for which the "
            f"{type(model).__name__} of its {CONFIG} has no place; if they are not another "
            "task's, the configuration is wrong, and so are the model's results",
            stacklevel=4,
        )


class _Reasons:
    def __init__(self, model: Any) -> None:
        config, state = model.config.get_text_config(), model.state_dict()
        self._spare = list(spare_tensor_patterns(model) or ())
        self._computed = {_last_two(name) for name, _ in model.named_buffers() if name not in state}
        first = getattr(config, "num_hidden_layers", None) or 0
        extra = getattr(config, "num_nextn_predict_layers", None) or 0
        self._prediction_layers = range(first, first + extra)

    def __call__(self, name: str) -> str | None:
        layer = _LAYER.search(name)
        if _PREDICTION_MODULE.search(name) or (layer and int(layer[1]) in self._prediction_layers):
            return "only speculative decoding runs the extra prediction layers"
        if _last_two(name) in self._computed or _OLD_BUFFER.search(f".{name}"):
            return "the model computes this buffer itself"
        if any(re.search(pattern, name) for pattern in self._spare):
            return "transformers lists it as one that the model does not need"
        return None


def _last_two(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _check_changes_no_weight(stored: StoredTensor, contents: Contents) -> None:
    module, _, own = stored.name.rpartition(".")
    if stored.dtype in FORMATS or own == "weight_packed":
        raise CheckpointError(
            f"{stored} is 8-bit, but the model that its {CONFIG} describes has no such layer"
        )
    is_a_layers_bias = own == "bias" and ".experts." not in module
    in_8_bit_layer = module in contents.layers and not is_a_layers_bias
    if in_8_bit_layer or _QUANTIZATION_TENSOR.search(stored.name):
        raise CheckpointError(f"{stored} is a quantization tensor that its format does not explain")
