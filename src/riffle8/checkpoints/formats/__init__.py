"""The 8-bit checkpoint formats. Each turns its configuration into the same `Description`."""

from collections.abc import Callable
from pathlib import Path

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import CONFIG, MODELOPT_CONFIG, read_json
from riffle8.checkpoints.formats import compressed_tensors, fbgemm, fp8, modelopt, quark
from riffle8.checkpoints.formats.description import Description, Fields, section, word

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is an older spelling

_READERS: dict[str, Callable[[Fields], Description]] = {
    "compressed_tensors": compressed_tensors.describe,
    "fp8": fp8.describe,
    "mxfp8": fp8.describe_mx,
    "fbgemm_fp8": fbgemm.describe,
    "modelopt": modelopt.describe,
    "modelopt_fp8": modelopt.describe,
    "modelopt_mxfp8": modelopt.describe,
    "modelopt_mixed": modelopt.describe,
    "quark": quark.describe,
}


def read_description(folder: Path) -> Description | None:
    """How the checkpoint says that it is quantized; None if it does not."""
    file = folder / CONFIG
    try:
        fields = _quantization_fields(read_json(file))
        if not fields and (folder / MODELOPT_CONFIG).is_file():
            file = folder / MODELOPT_CONFIG
            fields = read_json(file) | {"quant_method": "modelopt"}
        if not fields:
            return None
        return describe_fields(fields)
    except CheckpointError:
        raise
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file}: {error}") from error


def can_read(fields: Fields) -> bool:
    """Whether a `quantization_config` describes one of the 8-bit formats."""
    try:
        describe_fields(fields)
    except (ValueError, TypeError):
        return False
    return True


def describe_fields(fields: Fields) -> Description:
    method = word(fields, "quant_method", "modelopt" if "quant_algo" in fields else None)
    if method not in _READERS:
        raise ValueError(
            f"quant_method is {fields['quant_method']!r}; the formats that can be read are "
            "compressed-tensors, fp8, mxfp8, fbgemm_fp8, modelopt and quark"
        )
    return _READERS[method](fields)


def _quantization_fields(config: Fields) -> Fields:
    holders = (config, section(config, "text_config"))
    found = (section(holder, key) for holder in holders for key in CONFIG_KEYS)
    return next((fields for fields in found if fields), {})
