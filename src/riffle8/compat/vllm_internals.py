"""What riffle8 needs of vLLM, nearly all of which may change with any release."""

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

__all__ = [
    "Attention",
    "BaseKVCacheMethod",
    "FusedMoEMethodBase",
    "InductorPass",
    "LinearBase",
    "LinearMethodBase",
    "ParallelLMHead",
    "QuantizationConfig",
    "RoutedExperts",
    "UnquantizedLinearMethod",
]

# Latent attention splits the first of these, and gives the second to kernels of its own.
READ_AS_FLOATS = (".kv_b_proj", ".fused_qkv_a_proj")


# The configuration, which is current while a model is built


def additional_config() -> dict[str, Any]:
    """`--additional-config`, which is part of the compile cache's key."""
    given = get_current_vllm_config().additional_config
    return given if isinstance(given, dict) else {}


def offloads_weights() -> bool:
    config = get_current_vllm_config().offload_config
    return config.uva.cpu_offload_gb > 0 or config.prefetch.offload_group_size > 0


# Loading


class WeightLoading:
    def __init__(self) -> None:
        self.loads_dummies = get_current_vllm_config().load_config.load_format == "dummy"

    def placeholder(
        self, shape: tuple[int, ...], dtype: torch.dtype, stored: torch.dtype
    ) -> Tensor:
        return torch.empty(shape, dtype=stored, device="meta")  # vLLM warns of any other dtype

    def as_loadable(self, data: Tensor, *, is_stack: bool) -> Tensor:
        parameter = nn.Parameter(data, requires_grad=False)
        if not is_stack:
            vars(parameter).update(output_dim=0, input_dim=1)
        return parameter

    def part_key(self, where: dict[str, Any]) -> Hashable:
        names = ("loaded_shard_id", "shard_id", "expert_id")
        return tuple(where[name] for name in names if where.get(name) is not None)

    def count_parts(self, layer: Any, parts: int, where: dict[str, Any]) -> int:
        if "expert_id" in where:
            return int(layer.expert_map_manager.map_global_to_local(where["expert_id"]) != -1)
        shard = where.get("loaded_shard_id")
        return parts if shard is None else len(shard) if isinstance(shard, tuple) else 1


# Experts


def experts_obstacle(layer: Any, activations: Container[str]) -> str | None:
    """Why `down(activation(gate(x)) * up(x))` on the tokens at hand is not all that they do."""
    config, activation = layer.moe_config, layer.activation.value
    obstacles = {
        f"their activation is {activation}": activation not in activations,
        "their activation is clamped or scaled": any(
            each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        ),
        "they have biases": config.has_bias,
        "their router weighs their inputs": layer.apply_router_weight_on_input,
        "they take LoRA adapters": config.is_lora_enabled,
        "they exchange tokens by all-to-all": config.moe_parallel_config.use_all2all_kernels,
        "they move between ranks (EPLB)": config.moe_parallel_config.enable_eplb,
        "AITER routes their tokens": config.rocm_aiter_fmoe_enabled,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def local_experts(layer: Any, choices: Tensor) -> Tensor:
    """The router's choices as this rank numbers its experts; -1 for another rank's."""
    if layer.expert_map is None:
        return choices
    return torch.where(choices < 0, -1, layer.expert_map[choices])  # a padding token's is -1


# The compiler


def why_no_passes() -> str | None:
    """Why a pass would not run, or would find the norms already taken apart."""
    config = get_current_vllm_config().compilation_config
    if config.mode != CompilationMode.VLLM_COMPILE or config.backend != "inductor":
        return "vLLM's own compiler is not in use"
    return None if config.ir_enable_torch_wrap else "ir_enable_torch_wrap is off"


def custom_pass() -> Any:
    config = get_current_vllm_config().compilation_config
    return config.inductor_compile_config.get(current_platform.pass_key)


def set_custom_pass(pass_: InductorPass) -> None:
    """It runs after vLLM's fusions, and before its norms are lowered."""
    config = get_current_vllm_config().compilation_config
    config.inductor_compile_config[current_platform.pass_key] = pass_


def is_applicable(pass_: InductorPass) -> bool:
    return pass_.is_applicable_for_range(get_pass_context().compile_range)


class NormCall(NamedTuple):
    x: Node
    residual: Node | None
    weight: Node
    eps: float


def read_norm(node: Node) -> NormCall | None:
    """The arguments of an RMS norm that has a weight and spans the whole row."""
    arguments: list[Any] = list(node.args)
    if node.target is torch.ops.vllm_ir.rms_norm.default:
        arguments.insert(1, None)
    elif node.target is not torch.ops.vllm_ir.fused_add_rms_norm.default:
        return None
    if node.kwargs or arguments[2] is None or arguments[4:] not in ([], [None]):
        return None
    return NormCall(*arguments[:4])
