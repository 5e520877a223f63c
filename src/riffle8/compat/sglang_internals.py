"""What riffle8 needs of SGLang, all of which may change with any release."""

import json
from collections.abc import Container, Hashable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.parameter import ModelWeightParameter
from sglang.srt.layers.quantization.base_config import (
    FusedMoEMethodBase,
    LinearMethodBase,
    QuantizationConfig,
)
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_model
from sglang.srt.utils import get_bool_env_var, is_cuda, is_hip
from torch import Tensor, nn

__all__ = [
    "BaseKVCacheMethod",
    "FusedMoE",
    "FusedMoEMethodBase",
    "LinearBase",
    "LinearMethodBase",
    "ParallelLMHead",
    "QuantizationConfig",
    "RadixAttention",
    "StandardCombineInput",
    "UnquantizedLinearMethod",
]

# Latent attention splits the first of these, and gives the second to kernels of its own.
READ_AS_FLOATS = (".kv_b_proj", ".fused_qkv_a_proj_with_mqa")


def model_overrides() -> dict[str, Any]:
    """`--json-model-override-args`."""
    return json.loads(get_model().json_model_override_args)


class WeightLoading:
    def __init__(self) -> None:
        self.loads_dummies = get_model().load_format == "dummy"

    def placeholder(
        self, shape: tuple[int, ...], dtype: torch.dtype, stored: torch.dtype
    ) -> Tensor:
        """A model that saw an 8-bit dtype would prepare to give the weight to SGLang's kernels."""
        if self.loads_dummies:  # SGLang fills every parameter, and cannot fill one on meta
            return torch.empty((*shape[:-1], 0), dtype=dtype)
        return torch.empty(shape, dtype=dtype, device="meta")

    def as_loadable(self, data: Tensor, *, is_stack: bool) -> Tensor:
        if is_stack:
            return nn.Parameter(data, requires_grad=False)
        # Only this class can take several merged projections in one call.
        return ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=None)

    def part_key(self, where: dict[str, Any]) -> Hashable:
        names = ("loaded_shard_id", "shard_id", "expert_id")
        return tuple(where[name] for name in names if where.get(name) is not None)

    def count_parts(self, layer: Any, parts: int, where: dict[str, Any]) -> int:
        return parts  # SGLang neither counts, nor asks a loader whether it took a tensor


def experts_obstacle(layer: Any, activations: Container[str]) -> str | None:
    """Why `down(activation(gate(x)) * up(x))` on the tokens at hand is not all that they do."""
    config, runner = layer.moe_runner_config, get_moe_runner_backend()
    limits = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit, config.swiglu_limit
    obstacles = {
        f"their activation is {config.activation}": config.activation not in activations,
        "their activation is clamped or scaled": any(each is not None for each in limits),
        "they have no gate": not config.is_gated,
        "they have biases": layer.with_bias,
        "their router weighs their inputs": config.apply_router_weight_on_input,
        "their results are not summed": config.no_combine or config.no_combine_rows,
        "they exchange tokens by all-to-all": not get_moe_a2a_backend().is_none(),
        f"the MoE runner is {runner.value}": not (runner.is_auto() or runner.is_triton()),
        "AITER keeps a mask of them": _uses_aiter() and layer.moe_ep_size > 1,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def routed_factor(config: Any) -> float:
    """What SGLang's own experts multiply their sum by. Elsewhere the model does that."""
    applies = is_cuda() or (is_hip() and not _uses_aiter())
    return (config.routed_scaling_factor or 1.0) if applies else 1.0


def read_dispatch(dispatched: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, this rank's experts that they chose (-1 for another's), and their weights."""
    routes = dispatched.topk_output
    return dispatched.hidden_states, routes.topk_ids, routes.topk_weights


def _uses_aiter() -> bool:
    return is_hip() and get_bool_env_var("SGLANG_USE_AITER")
