"""`sglang serve --model-path MODEL --quantization riffle8`."""

import logging
from typing import Any

import torch
from torch import nn

from riffle8.compat import sglang_internals as sglang
from riffle8.integrations.engines.layers import (
    ACTIVATIONS,
    EXPERT_STEMS,
    ExpertsMethod,
    LinearMethod,
    refuse_codes,
)
from riffle8.integrations.engines.policy import Left, Policy
from riffle8.integrations.engines.settings import KEY, Settings
from riffle8.integrations.engines.slots import Loader


class Riffle8Config(sglang.QuantizationConfig):
    """name: riffle8's own, or the one that it has taken over, which promises FP8.

    stored: the checkpoint's `quantization_config`, if it has one.
    """

    def __init__(self, name: str, stored: dict[str, Any] | None) -> None:
        super().__init__()
        logger = logging.getLogger("riffle8")
        settings = Settings.read(sglang.model_overrides(), logger, can_fuse=False)
        self._policy = Policy(settings, stored, logger, None if name == KEY else "fp8")
        self.packed_modules_mapping = (stored or {}).get("packed_modules_mapping", {})

    def get_name(self) -> str:
        return KEY  # under one of SGLang's names, its models would expect that method's tensors

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Riffle8Config":
        return cls(KEY, config)

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        """A checkpoint may hold a shared expert in floats, or in another scheme than the rest."""
        return not self._policy.is_8_bit

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        policy = self._policy
        if isinstance(layer, sglang.LinearBase):
            needs_floats = prefix.endswith(sglang.READ_AS_FLOATS)
            merges = self.packed_modules_mapping
            treatment = policy.for_linear(prefix, merges, needs_floats=needs_floats)
            if not isinstance(treatment, Left):
                return Riffle8LinearMethod(prefix, policy, treatment, sglang.WeightLoading())
            if policy.is_8_bit:
                refuse_codes(layer, prefix, treatment.reason)
            return sglang.UnquantizedLinearMethod()
        if isinstance(layer, sglang.FusedMoE):
            treatment = policy.for_experts(prefix, sglang.experts_obstacle(layer, ACTIVATIONS))
            if not isinstance(treatment, Left):
                return Riffle8MoEMethod(prefix, policy, treatment, sglang.WeightLoading())
            if policy.is_8_bit:
                refuse_codes(layer, prefix, treatment.reason, EXPERT_STEMS)
        elif policy.is_8_bit and isinstance(layer, sglang.ParallelLMHead):
            refuse_codes(layer, prefix, "an engine's output head stays in floats")
        elif policy.is_8_bit and isinstance(layer, sglang.RadixAttention):
            return sglang.BaseKVCacheMethod(self)  # for the scales of SGLang's own 8-bit cache
        return None


class Riffle8LinearMethod(LinearMethod, sglang.LinearMethodBase):
    pass


class Riffle8MoEMethod(ExpertsMethod, sglang.FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Loader,
        **_: object,
    ) -> None:
        self.create_stacks(
            layer,
            (num_experts, hidden_size, intermediate_size_per_partition),
            params_dtype,
            weight_loader,
            is_cut=layer.moe_tp_size > 1,
            activation=layer.moe_runner_config.activation,
        )

    def create_moe_runner(self, layer: nn.Module, moe_runner_config: Any) -> None:
        self._factor = sglang.routed_factor(moe_runner_config)

    def apply(self, layer: nn.Module, dispatch_output: Any) -> Any:
        x, choices, weights = sglang.read_dispatch(dispatch_output)
        y = self.run(x, choices, weights if self._factor == 1 else weights * self._factor)
        return sglang.StandardCombineInput(hidden_states=y)
