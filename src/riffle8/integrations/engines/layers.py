"""An engine's linear layer and its layer of experts, in what both engines have in common."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.checkpoints.errors import CheckpointError
from riffle8.integrations.engines.policy import Policy, Treatment
from riffle8.integrations.engines.products import engine_linear
from riffle8.integrations.engines.share import Share
from riffle8.integrations.engines.slots import Engine, Loader, Receiver
from riffle8.nn.experts import Experts
from riffle8.tensor import PackedTensor, oriented

EXPERT_STEMS = "w13_", "w2_"  # gate and up, and down
# By the engines' names, which `r8.Experts` knows by transformers'.
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}


class Method:
    """Its public methods have the names under which the engines call them."""

    def __init__(self, name: str, policy: Policy, treatment: Treatment, engine: Engine) -> None:
        self._name, self._policy, self._treatment, self._engine = name, policy, treatment, engine
        self._receivers: list[Receiver] = []

    def _receive(self, layer: nn.Module, share: Share, loader: Loader, stem: str = "") -> None:
        receiver = Receiver(self._policy, self._treatment, share, self._engine, stem)
        receiver.attach(layer, loader)
        self._receivers.append(receiver)

    def restore_weights_before_loading(self, layer: nn.Module) -> None:
        for receiver in self._receivers:
            receiver.discard()

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._policy.warn_of_unused_globs()
        for receiver in self._receivers:
            receiver.finish()


class LinearMethod(Method):
    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: Sequence[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Loader,
        **_: object,
    ) -> None:
        share = Share(
            self._name,
            tuple(output_partition_sizes),
            input_size_per_partition,
            params_dtype,
            torch.get_default_device(),
            cuts_rows=sum(output_partition_sizes) < output_size,
            cuts_columns=input_size_per_partition < input_size,
        )
        self._receive(layer, share, weight_loader)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        if type(weight) is PackedTensor:
            return engine_linear(x, oriented(weight), bias)
        assert isinstance(weight, Tensor)
        return F.linear(x, weight, bias)  # an 8-bit checkpoint has left this one in floats


class ExpertsMethod(Method):
    _experts: Experts | None = None

    def create_stacks(
        self,
        layer: nn.Module,
        sizes: tuple[int, int, int],  # this rank's experts, their inputs, their inner width
        dtype: torch.dtype,
        loader: Loader,
        *,
        is_cut: bool,  # other ranks hold more of each expert's inner width
        activation: str,
    ) -> None:
        (experts, hidden, inner), device = sizes, torch.get_default_device()
        self._activation = ACTIVATIONS[activation]
        gate_up = Share(self._name, (inner, inner), hidden, dtype, device, is_cut, False, experts)
        down = Share(self._name, (hidden,), inner, dtype, device, False, is_cut, experts)
        for stem, share in zip(EXPERT_STEMS, (gate_up, down), strict=True):
            self._receive(layer, share, loader, stem)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        if self._experts is None:  # every update ends in these same parameters
            gate_up, down = (getattr(layer, f"{stem}weight") for stem in EXPERT_STEMS)
            self._experts = Experts(gate_up, down, self._activation)

    def run(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        assert self._experts is not None
        return self._experts(x, choices, weights)


def refuse_codes(layer: nn.Module, name: str, reason: str, stems: tuple[str, ...] = ("",)) -> None:
    """For a layer that is left to the engine, which may copy 8-bit codes as if they were floats."""

    def refuse(*_: object, **__: object) -> None:
        raise CheckpointError(f"{name} is stored in 8 bits, but riffle8 leaves it out: {reason}")

    for stem, scale in itertools.product(stems, ("weight_scale", "weight_scale_inv")):
        trap = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)
        vars(trap).update(weight_loader=refuse)
        layer.register_parameter(stem + scale, trap)
