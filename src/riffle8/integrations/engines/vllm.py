"""`vllm serve MODEL --quantization riffle8`."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.compat import vllm_internals as vllm
from riffle8.integrations.engines.layers import (
    ACTIVATIONS,
    EXPERT_STEMS,
    ExpertsMethod,
    LinearMethod,
    refuse_codes,
)
from riffle8.integrations.engines.policy import Left, Policy, describe
from riffle8.integrations.engines.settings import KEY, Settings
from riffle8.integrations.engines.slots import Loader
from riffle8.integrations.engines.vllm_fusion import FusionPass


class Riffle8Config(vllm.QuantizationConfig):
    """stored: the checkpoint's `quantization_config`, if it has one."""

    def __init__(self, name: str, stored: dict[str, Any] | None) -> None:
        super().__init__()
        describe(stored)  # a format that cannot be read is refused before any worker starts
        self._name, self._stored = name, stored
        self._policy: Policy | None = None  # made in a worker, since this object travels there

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": None}

    def get_name(self) -> str:
        return self._name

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

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Some models give their layers other names than the checkpoint does."""
        if self._stored is None or not isinstance(self._stored.get("config_groups"), dict):
            return

        def with_new_names(group: dict[str, Any]) -> dict[str, Any]:
            targets = group.get("targets", [])
            paths = [each for each in targets if "." in each and not each.startswith("re:")]
            return group | {"targets": [*targets, *hf_to_vllm_mapper.apply_list(paths)]}

        groups = {
            name: with_new_names(each) for name, each in self._stored["config_groups"].items()
        }
        self._stored, self._policy = self._stored | {"config_groups": groups}, None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        policy = self._policy = self._policy or _start(self._stored)
        if isinstance(layer, vllm.LinearBase):
            needs_floats, merges = prefix.endswith(vllm.READ_AS_FLOATS), self.packed_modules_mapping
            treatment = policy.for_linear(prefix, merges, needs_floats=needs_floats)
            if not isinstance(treatment, Left):
                return Riffle8LinearMethod(prefix, policy, treatment, vllm.WeightLoading())
            if policy.is_8_bit:
                refuse_codes(layer, prefix, treatment.reason)
            return vllm.UnquantizedLinearMethod()
        if isinstance(layer, vllm.RoutedExperts):
            treatment = policy.for_experts(prefix, vllm.experts_obstacle(layer, ACTIVATIONS))
            if not isinstance(treatment, Left):
                return Riffle8MoEMethod(layer, prefix, policy, treatment, vllm.WeightLoading())
            if policy.is_8_bit:
                refuse_codes(layer, prefix, treatment.reason, EXPERT_STEMS)
        elif policy.is_8_bit and isinstance(layer, vllm.ParallelLMHead):
            refuse_codes(layer, prefix, "an engine's output head stays in floats")
        elif policy.is_8_bit and isinstance(layer, vllm.Attention):
            return vllm.BaseKVCacheMethod(self)  # for the scales of vLLM's own 8-bit cache
        return None


class Riffle8LinearMethod(LinearMethod, vllm.LinearMethodBase):
    pass


class Riffle8MoEMethod(ExpertsMethod, vllm.FusedMoEMethodBase):
    def __init__(self, layer: Any, *arguments: Any) -> None:
        vllm.FusedMoEMethodBase.__init__(self, layer.moe_config)
        ExpertsMethod.__init__(self, *arguments)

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
            is_cut=self.moe.tp_size > 1,
            activation=layer.activation.value,
        )

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object
    ) -> Tensor:
        """vLLM runs the shared experts itself."""
        return self.run(x, vllm.local_experts(layer, topk_ids), topk_weights)


def _start(stored: dict[str, Any] | None) -> Policy:
    """vLLM builds its compiler after the layers, so the first of them can still add a pass."""
    logger = logging.getLogger("vllm.riffle8")
    settings = Settings.read(vllm.additional_config(), logger, can_fuse=True)
    policy = Policy(settings, stored, logger)
    if vllm.offloads_weights():
        raise ValueError("riffle8's weights cannot be offloaded by vLLM; leave out that option")
    if settings.fuse and (reason := vllm.why_no_passes()):
        policy.tell(f"norms and activations are not fused into the products, because {reason}")
    elif settings.fuse and not isinstance(first := vllm.custom_pass(), FusionPass):
        vllm.set_custom_pass(FusionPass(first))
    return policy
