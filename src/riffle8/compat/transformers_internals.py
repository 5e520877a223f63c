"""What riffle8 needs of transformers, and transformers has no public name for."""

import inspect
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# To build a model, transformers changes torch's default dtype and patches its own classes, for
# the whole process.
BUILDING = threading.RLock()


def with_special_floats(fields: dict[str, Any]) -> dict[str, Any]:
    """A configuration's JSON, with the infinities and NaNs that JSON cannot hold put back."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig._decode_special_floats(fields)


def build_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with BUILDING:
        return model_class._from_config(config, dtype=dtype)


def spare_tensor_patterns(model: Any) -> Iterable[str] | None:
    """Of the tensors that a checkpoint may hold although the model has no use for them."""
    return model._keys_to_ignore_on_load_unexpected


def optional_tensor_patterns(model: Any) -> Iterable[str] | None:
    return model._keys_to_ignore_on_load_missing


def float32_module_names(model: Any) -> set[str]:
    """Parts of the names of the modules that the model's code wants in float32."""
    lists = (getattr(model, f"_keep_in_fp32_modules{each}", None) for each in ("", "_strict"))
    return {name for names in lists for name in names or ()}


def source_conversions(model: Any) -> list | None:
    """The renamings and conversions that loading applied, and that saving will undo."""
    return getattr(model, "_weight_conversions", None)


def set_source_conversions(model: Any, conversions: list | None) -> None:
    model._weight_conversions = conversions


def has_experts_interface(module_class: type) -> bool:
    """transformers marks each class that its experts interface can run."""
    return hasattr(module_class, "_apply_gate")


def has_plain_expert_gate(experts_class: Any) -> bool:
    """Whether the gate is `act_fn(first half) * second half`."""
    return experts_class._apply_gate.__name__ == "_default_apply_gate"


def apply_expert_gate(experts_class: Any, module: nn.Module, gate_up: Tensor) -> Tensor:
    return experts_class._apply_gate(module, gate_up)


def has_loaded_adapter(model: Any) -> bool:
    """After `model.load_adapter`, `save_pretrained` writes the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


# Attributes of a model or a configuration that generating sets, and that no decoding step reads.
CHANGED_BY_GENERATE = frozenset(
    ("_experts_implementation_internal", "prepare_inputs_for_generation", "rope_deltas")
)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation


def attention_functions() -> tuple[dict, dict]:
    """The live tables in which attention is looked up by name."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping


def unwrapped(function: Any) -> Any:
    """Where the `kernels` library is installed, it wraps some functions in modules."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def suits_static_cache(model: Any) -> bool:
    """Whether its code takes a length from the cache, and never from the shape of its keys."""
    return model._can_compile_fullgraph
