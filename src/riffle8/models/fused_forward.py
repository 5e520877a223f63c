"""A stack's `forward`, which the decoder answers whenever it can give the same result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riffle8.models.cache_setting import CACHE_SETTING
from riffle8.models.call import parameter_names, require
from riffle8.models.decoder import Decoder
from riffle8.models.families import FAMILIES
from riffle8.models.planned_forward import PlannedForward, require_plain_stack
from riffle8.models.trial import Verdict, verify
from riffle8.runtime.cache import CACHE_NAMES

_TAKEN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "cache"}
_TAKEN |= {"per_layer_inputs"}
_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Plan(NamedTuple):
    decoder: Decoder
    verdict: Verdict
    parameters: list[Tensor]
    defaults: dict[str, Any]  # from the configuration, which is slow to read


class FusedForward(PlannedForward[_Plan]):
    """Pickles of whole models name this class."""

    __slots__ = ()
    serves_steps = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack, plan = self.model, self.plan_for_call()
        if plan is not None and (inputs := self._inputs(plan, args, kwargs)):
            as_tuple = inputs.pop("return_dict") is False
            hidden, cache = plan.decoder(
                stack, quantizes_cache=CACHE_SETTING in vars(stack), **inputs
            )
            output = plan.verdict.output_type(hidden, **{plan.verdict.cache_field: cache})
            return output.to_tuple() if as_tuple else output
        return self._class.forward(stack, *args, **kwargs)

    def make_plan(self, stack: Any) -> _Plan:
        config, parameters = stack.config, require_plain_stack(stack)
        is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        require(not is_bidirectional, "its attention is not causal")
        family = FAMILIES[type(stack).__name__]
        verdict = verify(stack, family)
        defaults = {name: getattr(config, name, False) for name in (*_RECORDED, "use_cache")}
        defaults |= {name: getattr(config, name, True) for name in ("return_dict", "is_causal")}
        return _Plan(Decoder(stack, family, verdict.mixer_fault), verdict, parameters, defaults)

    def explain(self, plan: _Plan) -> Iterator[tuple[str, str]]:
        for index, stages in enumerate(plan.decoder.layers):
            yield f"layers.{index}", "\n".join(map(str, stages))

    def _inputs(self, plan: _Plan, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The decoder's arguments. None leaves the call, and any mistake in it, to transformers."""
        names = parameter_names(self._class)
        given = dict(zip(names, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            return None
        if "cache" not in names and given.get("cache") is not None:
            return None  # an older transformers' continuous batching, whose attention writes to it
        inputs = plan.defaults | {
            "cache" if name in CACHE_NAMES else name: value
            for name, value in given.items()
            if value is not None and (name != "logits_to_keep" or name not in names)
        }
        if any(inputs.pop(name) for name in _RECORDED) or not inputs.pop("is_causal"):
            return None
        if (inputs.keys() - _TAKEN) & {*names, "shared_kv_states", "return_shared_kv_states"}:
            return None
        tokens, x, like = inputs.get("input_ids"), inputs.get("inputs_embeds"), plan.decoder.like
        if x is None:
            is_usual = type(tokens) is Tensor and tokens.dim() == 2 and tokens.numel() > 0
        else:
            is_usual = tokens is None and type(x) is Tensor and x.dim() == 3 and x.numel() > 0
            is_usual = is_usual and (x.dtype, x.device) == (like.dtype, like.device)
        # Fused kernels promote no types, and record no gradients.
        if not is_usual or torch.is_autocast_enabled(like.device.type):
            return None
        if torch.is_grad_enabled() and _needs_gradient(*plan.parameters, *inputs.values()):
            return None
        return inputs


def _needs_gradient(*inputs: Any) -> bool:
    """Besides the embeddings and the parameters, a mask may be learned, or a cache."""
    held = (
        value
        for each in inputs
        for layer in getattr(each, "layers", ())
        for value in vars(layer).values()
    )
    return any(getattr(each, "requires_grad", False) for each in (*inputs, *held))
