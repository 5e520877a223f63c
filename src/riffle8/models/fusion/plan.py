"""How one decoder layer runs: which of its parts are fused, and which run as they are."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.cache_utils import Cache

from riffle8.models.fusion.fused_parts import FusedAttention, FusedMlp, Operand
from riffle8.models.fusion.moe import FloatNorm, FusedRouting, is_sparse
from riffle8.models.fusion.probe import NotFusableError, is_hooked, require
from riffle8.models.fusion.recognize import (
    CACHE_NAMES,
    LayerForm,
    recognize_attention,
    recognize_mlp,
    recognize_norm,
)
from riffle8.models.fusion.watch import plain_parameters
from riffle8.ops.add_rmsnorm_quantize import Norm, add_rmsnorm_quantize
from riffle8.ops.target import Target

PartT = TypeVar("PartT")

_HANDOVER = "_riffle8_handover"


class _Entry:
    """The way into attention or the MLP: the residual sum, the norm, and perhaps the quantizer."""

    def __init__(self, module: Callable, fused: tuple[Norm, Target] | None) -> None:
        self._module, self.fused = module, fused

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Operand, Tensor]:
        if self.fused is None:
            total = x if residual is None else residual + x
            return Operand(self._module(total)), total
        codes, scale, total = add_rmsnorm_quantize(x, residual, *self.fused)
        return Operand(codes, scale), total


@dataclass
class _Handover:
    """Rides on a layer's output, so that the next layer's norm can take the last residual sum.

    A layer cannot know which comes next, so it learns that from the first forward pass.
    """

    sender: "weakref.ref[Plan]"
    masks: dict[int, Any]
    receiver: "Plan | None" = None
    operand: Operand | None = None
    version: int = 0  # of the output, which someone in between may write to

    def __reduce__(self) -> tuple:
        return OrderedDict, ()  # a saved hidden state carries nothing that torch.load would refuse


class Plan:
    """Making one merges the layer's projections. It holds no reference to the layer itself."""

    def __init__(self, layer: Any, form: LayerForm) -> None:
        has_global_hooks = (
            torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
        )
        require(not has_global_hooks, "every module has a hook")
        self._form = form
        self._attention_module, self._mlp_module = attention, mlp = layer.self_attn, layer.mlp
        self.report: list[str] = []
        self._attention = self._try(
            "attention", lambda: FusedAttention(attention, recognize_attention(attention))
        )
        self._mlp: FusedMlp | None = None
        if is_sparse(mlp):
            self._mlp_module = self._try("router", lambda: FusedRouting(mlp)) or mlp
        else:
            self._mlp = self._try("MLP", lambda: FusedMlp(recognize_mlp(mlp)))
        self._attention_entry = self._entry("attention", form.attention_norm, self._attention)
        if is_sparse(mlp):
            norm = self._try("experts' norm", lambda: FloatNorm(form.mlp_norm))
            self._mlp_entry = _Entry(norm or form.mlp_norm, None)
        else:
            self._mlp_entry = self._entry("MLP", form.mlp_norm, self._mlp)

        self._plain = plain_parameters(layer)
        self._dtypes = {each.dtype for each in layer.parameters()}
        self._ignored_cache = next(
            name for name in reversed(CACHE_NAMES) if name not in form.defaults
        )
        self._is_observed = is_hooked(layer, counting_transformers=False)
        self._next: Callable[[], Plan | None] = lambda: None

    def _try(self, name: str, make: Callable[[], PartT]) -> PartT | None:
        try:
            part = make()
        except NotFusableError as reason:
            self.report.append(f"{name}: not fused, because {reason}")
            return None
        self.report.append(f"{name}: {part}")
        return part

    def _entry(
        self, name: str, module: nn.Module, block: FusedAttention | FusedMlp | None
    ) -> _Entry:
        try:
            if block is None or block.first.target is None:
                raise NotFusableError("what follows it takes floats")
            fused = recognize_norm(module), block.first.target
        except NotFusableError as reason:
            self.report.append(f"{name}'s norm: not fused, because {reason}")
            return _Entry(module, None)
        self.report.append(f"{name}'s norm: one kernel with the residual sum and the quantizer")
        return _Entry(module, fused)

    def accepts(self, x: Tensor, arguments: dict[str, Any]) -> bool:
        """Fused kernels record no gradients, and promote no types."""
        if type(x) is not Tensor or x.dim() != 3 or x.numel() == 0 or x.dtype not in self._dtypes:
            return False
        if torch.is_grad_enabled() and _needs_gradient(x, *self._plain, *arguments.values()):
            return False
        if self._ignored_cache in arguments or torch.is_autocast_enabled(x.device.type):
            return False
        return self._attention is None or self._attention.accepts(x, arguments)

    def __call__(self, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        form, dtype = self._form, x.dtype
        operand, masks = self._receive(x)
        arguments = form.defaults | arguments
        if self._attention is None:
            update, _ = self._attention_module(hidden_states=operand.values, **arguments)
        else:
            update = self._attention(operand, dtype, arguments, masks)
        if form.attention_post is not None:
            update = form.attention_post(update)

        operand, x = self._mlp_entry(update, x)
        update = (
            self._mlp_module(operand.values) if self._mlp is None else self._mlp(operand, dtype)
        )
        if form.mlp_post is not None:
            update = form.mlp_post(update)
        return self._send(update, x, masks)

    def _receive(self, x: Tensor) -> tuple[Operand, dict[int, Any]]:
        handover = vars(x).pop(_HANDOVER, None)
        if not handover:
            return self._attention_entry(x, None)[0], {}
        if handover.receiver is self and handover.version == x._version:
            return handover.operand, handover.masks
        sender = handover.sender()
        if sender is not None and self._attention_entry.fused and not self._is_observed:
            sender._next = weakref.ref(self)
        return self._attention_entry(x, None)[0], handover.masks

    def _send(self, update: Tensor, x: Tensor, masks: dict[int, Any]) -> Tensor:
        if self._is_observed:  # a hook may keep the output, or write to it unseen through .data
            return x + update
        receiver, handover = self._next(), _Handover(weakref.ref(self), masks)
        if receiver is None or not receiver.takes_from(x):
            total = x + update
        else:
            with counting_versions():
                handover.operand, total = receiver._attention_entry(update, x)
            handover.receiver, handover.version = receiver, total._version
        setattr(total, _HANDOVER, handover)
        return total

    def takes_from(self, x: Tensor) -> bool:
        fused = self._attention_entry.fused
        return fused is not None and (fused[0].weight.device, fused[0].weight.dtype) == (
            x.device,
            x.dtype,
        )


def _needs_gradient(*inputs: Any) -> bool:
    """Besides x and the parameters, a cache may be learned, as in prefix tuning, or a mask."""
    for each in inputs:
        if isinstance(each, Cache):
            layers = getattr(each, "layers", ())
            each = tuple(value for layer in layers for value in vars(layer).values())
        if _needs_gradient(*each) if type(each) is tuple else getattr(each, "requires_grad", False):
            return True
    return False


@contextlib.contextmanager
def counting_versions() -> Iterator[None]:
    """Tensors made in inference mode do not count the writes to them."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
