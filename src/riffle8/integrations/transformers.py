"""riffle8 as one of transformers' quantizers. Importing this module registers it."""

import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm

from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import CONFIG, list_tensors
from riffle8.checkpoints.formats import CONFIG_KEYS, can_read
from riffle8.checkpoints.reading import Reading, Request
from riffle8.compat.transformers_loading import (
    READER,
    allow_own_readers,
    before_choosing_a_quantizer,
    without_default_hub_kernels,
)
from riffle8.convert.own_methods import install_own_methods
from riffle8.integrations.config import Method, Riffle8Config
from riffle8.models.cache_setting import set_cache
from riffle8.models.fusion import fuse_model

_WAS_QUANTIZED = "riffle8_was_quantized"  # a configuration's field, until its model is built

_claims_8_bit = threading.Event()


class PreparedConfig(Riffle8Config):
    """For a caller that has found and checked the checkpoint itself."""

    request: Request

    def __deepcopy__(self, memo: dict) -> "PreparedConfig":
        return self  # transformers copies it, but a process group cannot be copied


class Riffle8Quantizer(HfQuantizer):
    """Leaves the model that `quantize_model` would, and no mark of itself.

    With one, transformers would refuse casts, and write a `quant_method` that nothing else reads.
    """

    is_trainable = True
    _bar: Any = None
    _reading: Reading | None = None

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        _take_quantization(model.config)
        was_quantized = vars(model.config).pop(_WAS_QUANTIZED, False)
        if isinstance(config, PreparedConfig):
            request = config.request
        else:
            contents = _read_contents(checkpoint_files)
            if was_quantized and (contents is None or contents.description is None):
                raise CheckpointError(
                    f"{model.name_or_path} is quantized, which riffle8 reads only from "
                    f"safetensors files, beside the {CONFIG} that describes them"
                )
            request = Request(contents, config.scheme_on, config.skip, self._show_progress)
        with torch.device("cpu"):  # the model is built under the meta device
            self._reading = Reading(model, request)
        if self._reading.match.is_8_bit and config.scheme not in (None, "auto"):
            warnings.warn(
                f"{model.name_or_path} is already 8-bit, so it keeps its own scheme", stacklevel=3
            )
        vars(model)[READER] = self._reading
        if config.fuse:
            without_default_hub_kernels(model)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_8_bit = self._reading is not None and param_name in self._reading.names_in_8_bits
        return 1 if is_8_bit else param.element_size()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        del model.hf_quantizer
        self._reading = None  # it holds the model, in a cycle that `del model` would not free
        if self.quantization_config.fuse:
            fuse_model(model)
            set_cache(model, self.quantization_config.cache)
        install_own_methods(model)

    def _show_progress(self, done: int, total: int) -> None:
        if done == 1:
            self._bar = tqdm(total=total, desc="Loading 8-bit weights")
        self._bar.update()
        if done == total:
            self._bar.close()


def claim_8_bit_checkpoints() -> None:
    _claims_8_bit.set()


def _choose(config: Any, asked: Any) -> Any:
    """The quantization config to load with. Where it is riffle8's, the stored one is set aside."""
    is_distributed = getattr(config, "distributed_config", None) is not None
    if asked is None and isinstance(vars(config).get("quantization_config"), Riffle8Config):
        asked = vars(config).pop("quantization_config")
    if isinstance(asked, dict) and asked.get("quant_method") == Method.RIFFLE8:
        asked = Riffle8Config.from_dict(asked)
    elif not isinstance(asked, Riffle8Config) and _claims_8_bit.is_set() and not is_distributed:
        stored = next(_stored_quantization(config), None)
        if isinstance(stored, dict) and can_read(stored) and _adds_nothing(asked, stored):
            asked = Riffle8Config()
    if isinstance(asked, Riffle8Config):
        if is_distributed:
            raise ValueError(
                "Riffle8Config does not go with transformers' own parallelism; use "
                "r8.load(name, mesh=mesh)"
            )
        vars(config)[_WAS_QUANTIZED] = any(_stored_quantization(config))
        _take_quantization(config)
    return asked


def _refuse_codes_as_floats(files: list[str]) -> None:
    """A converted model's config has no `quantization_config`, and may be passed or saved."""
    if not _claims_8_bit.is_set():
        return
    for file in (each for each in files if each.endswith(".safetensors")):
        with safe_open(file, "pt") as tensors:
            names = set(tensors.keys())
            scaled = (name for name in sorted(names) if f"{name}_scale" in names)
            for name in scaled:
                if tensors.get_slice(name).get_dtype().startswith(("I8", "F8")):
                    raise CheckpointError(
                        f"{name} in {file} holds 8-bit codes, but the configuration has no "
                        "quantization_config, so they would be taken for floats; leave out "
                        "config=, or if config.json was replaced, save the model again"
                    )


def _adds_nothing(asked: Any, stored: dict[str, Any]) -> bool:
    """lm-eval hands a checkpoint's own quantization config back to `from_pretrained`."""
    if asked is None or isinstance(asked, dict):
        return asked in (None, stored)
    is_same_method = asked.quant_method == stored.get("quant_method")
    return is_same_method and asked.to_dict() == type(asked).from_dict(dict(stored)).to_dict()


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for each in vars(config).values():
        if isinstance(each, PreTrainedConfig):
            yield from _configs(each)


def _stored_quantization(config: Any) -> Iterator[Any]:
    found = (vars(each).get(key) for each in _configs(config) for key in CONFIG_KEYS)
    return filter(None, found)


def _take_quantization(config: Any) -> None:
    for each in _configs(config):
        for key in CONFIG_KEYS:
            vars(each).pop(key, None)


def _read_contents(files: list[str] | None) -> Contents | None:
    """None unless the weights are safetensors, with their configuration."""
    paths = [Path(each) for each in files or ()]
    if not paths or any(each.suffix != ".safetensors" for each in paths):
        return None
    folder = next((each for each in paths[0].parents[:2] if (each / CONFIG).is_file()), None)
    return None if folder is None else read_contents(folder, list_tensors(folder, paths))


register_quantization_config(Method.RIFFLE8.value)(Riffle8Config)
register_quantizer(Method.RIFFLE8.value)(Riffle8Quantizer)
allow_own_readers(_refuse_codes_as_floats)
before_choosing_a_quantizer(_choose)
