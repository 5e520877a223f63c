"""riffle8 as one of diffusers' quantizers."""

import enum
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer
from torch import Tensor

from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.diffusion_models import left_in_floats, match_by_name
from riffle8.checkpoints.files import list_tensors
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.compat.diffusers_internals import register_quantizer, remove_config_field
from riffle8.convert.linear_weights import WeightGroup, find_weights
from riffle8.convert.own_methods import install_own_methods
from riffle8.functional import preshuffle
from riffle8.hardware import resolve_device
from riffle8.offloading import allow_disk_offloading, parked


class _Method(enum.StrEnum):
    COMPRESSED_TENSORS = "compressed-tensors"


class StoredConfig(dict):
    """A checkpoint's own `quantization_config`. Its folder tells the rest."""

    quant_method = _Method.COMPRESSED_TENSORS

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "StoredConfig":
        return cls(fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


class Riffle8Quantizer(DiffusersQuantizer):
    """Leaves the model that `quantize_model` would, whose own `save_pretrained` writes it."""

    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # each thread would hold a float weight

    _contents: Contents | None = None
    _main = torch.device("cpu")

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if getattr(self.quantization_config, "cache", None):
            raise ValueError("cache= is for transformers' decoders; a model of diffusers has none")
        places = list(device_map.values()) if isinstance(device_map, dict) else []
        if "disk" in places:
            raise ValueError(
                "diffusers would write the weights to the disk before they are 8-bit; load the "
                "model without a device_map, and then call accelerate.disk_offload"
            )
        devices = (resolve_device(each) for each in places)
        self._main = next((each for each in devices if each.type != "cpu"), self._main)

    def adjust_target_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        return torch.int8

    def get_special_dtypes_update(
        self, model: Any, torch_dtype: torch.dtype | None
    ) -> dict[str, torch.dtype]:
        """For a `device_map` that is computed from the weights' sizes."""
        names = (name for name, _ in model.named_parameters() if name not in self._groups)
        return dict.fromkeys(names, torch_dtype or torch.float32)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        files = [Path(each) for each in checkpoint_files]
        contents = read_contents(files[0].parent, list_tensors(files[0].parent, files))
        self._contents = contents
        return [*contents.others, *(f"{name}.weight" for name in contents.layers)]

    def preprocess_model(self, model: Any, **_: Any) -> None:
        allow_disk_offloading()
        remove_config_field(model, "quantization_config")
        self._stored: dict[str, LayerSource] = {}
        if self._contents is None:
            config = self.quantization_config
            head = config.scheme_on(self._main).head
            groups = find_weights(model, left_in_floats(model, config.skip), head=head)
        else:
            layers: Any = match_by_name(model, self._contents).layers
            self._stored = {f"{name}.weight": source for name, source in layers.items()}
            groups = [WeightGroup(name, (model.get_submodule(name),)) for name in layers]
        self._groups = {f"{group.name}.weight": group for group in groups}

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """diffusers would cast codes to floats, so it gets empty tensors in their place."""
        for name in self._stored.keys() & state_dict.keys():
            state_dict[name] = torch.empty(state_dict[name].shape, device="meta")
        return state_dict

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **_: Any
    ) -> bool:
        return param_name in self._groups

    def create_quantized_param(
        self, model: Any, values: Tensor, name: str, target_device: Any, *args: Any, **_: Any
    ) -> None:
        home = resolve_device(target_device)
        device = self._main if home.type == "cpu" else home  # where accelerate will run it
        if name in self._stored:
            weight = preshuffle(self._stored[name].read(device, values.dtype))
        else:
            weight = self.quantization_config.scheme_on(self._main).pack(values.to(device))
        self._groups[name].install(weight if device == home else parked(weight, home))

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """diffusers asks for this method, but `preprocess_model` would also mark the model."""

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._groups, self._stored, self._contents = {}, {}, None  # the model keeps its quantizer
        install_own_methods(model)
        return model


def register(method: str, config_class: type) -> None:
    register_quantizer(method, config_class, Riffle8Quantizer)
    register_quantizer(StoredConfig.quant_method.value, StoredConfig, Riffle8Quantizer)
