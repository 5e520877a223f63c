"""A stack's `forward`, which the decoder answers whenever it can give the same result."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riffle8.compat.modules import global_hook_tables
from riffle8.compat.torch_internals import is_jit_tracing, is_transformed
from riffle8.models.cache_setting import CACHE_SETTING
from riffle8.models.call import NotFusableError, parameter_names, require
from riffle8.models.decoder import Decoder
from riffle8.models.families import FAMILIES
from riffle8.models.trial import Verdict, verify
from riffle8.runtime.cache import CACHE_NAMES
from riffle8.runtime.stand_in import StandIn
from riffle8.runtime.watch import Watch, foreign_code

_TAKEN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "cache"}
_TAKEN |= {"per_layer_inputs"}
_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")
_planning = threading.RLock()


class _Plan(NamedTuple):
    decoder: Decoder
    verdict: Verdict
    parameters: list[Tensor]
    defaults: dict[str, Any]  # from the configuration, which is slow to read


class FusedForward(StandIn):
    __slots__ = ("_state",)
    method = "forward"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._state: tuple[Watch, _Plan | str] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack = self.model
        # A trace would keep a page table's addresses, and fused kernels have no tangents.
        is_traced = torch.compiler.is_compiling() or is_jit_tracing() or is_transformed()
        plan = None if is_traced else self.plan()
        if isinstance(plan, _Plan) and (inputs := self._inputs(plan, args, kwargs)):
            as_tuple = inputs.pop("return_dict") is False
            hidden, cache = plan.decoder(
                stack, quantizes_cache=CACHE_SETTING in vars(stack), **inputs
            )
            output = plan.verdict.output_type(hidden, **{plan.verdict.cache_field: cache})
            return output.to_tuple() if as_tuple else output
        return self._class.forward(stack, *args, **kwargs)

    def forget(self) -> None:
        self._state = None

    def plan(self) -> _Plan | str:
        """For the stack as it is now, or the reason why there is none."""
        if (state := self._state) is not None and state[0].holds():
            return state[1]
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a graph is being captured"  # moving weights would only be recorded, not done
        with _planning, torch.inference_mode(False), torch.no_grad():
            self._state = state = None  # it holds the weights that merging replaces
            try:
                plan: _Plan | str = _make_plan(self.model)
            except NotFusableError as reason:
                plan = str(reason)
            self._state = Watch(self.model), plan
        return plan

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


def _make_plan(stack: Any) -> _Plan:
    config, parameters = stack.config, list(stack.parameters())
    require(not any(global_hook_tables()), "every module has a hook")
    require(not (reason := foreign_code(stack)), f"it {reason}")
    require(not any(each.is_meta for each in parameters), "some of its weights hold no values")
    require(parameters[0].dtype != torch.float64, "it computes in float64")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    require(not is_bidirectional, "its attention is not causal")
    drops = any(rate for name, rate in vars(config).items() if name.endswith(("dropout", "pdrop")))
    require(
        not (drops and any(each.training for each in stack.modules())), "it trains with dropout"
    )
    family = FAMILIES[type(stack).__name__]
    verdict = verify(stack, family)
    defaults = {name: getattr(config, name, False) for name in (*_RECORDED, "use_cache")}
    defaults |= {name: getattr(config, name, True) for name in ("return_dict", "is_causal")}
    return _Plan(Decoder(stack, family, verdict.mixer_fault), verdict, parameters, defaults)


def _needs_gradient(*inputs: Any) -> bool:
    """Besides the embeddings and the parameters, a mask may be learned, or a cache."""
    held = (
        value
        for each in inputs
        for layer in getattr(each, "layers", ())
        for value in vars(layer).values()
    )
    return any(getattr(each, "requires_grad", False) for each in (*inputs, *held))
