"""An encoder stack's `forward`: transformers' own, on a twin whose layers are fused.

So embeddings, masks, poolers and outputs stay transformers'. The twin shares all other modules.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riffle8.compat.modules import bare_copy, own_children
from riffle8.compat.transformers_internals import attention_implementation
from riffle8.models.attention import PAGED_IMPLEMENTATIONS
from riffle8.models.call import NotFusableError, parameter_names, require
from riffle8.models.encoder import Encoder
from riffle8.models.encoder_families import ENCODER_FAMILIES
from riffle8.models.encoder_layer import Sublayer, find_path, read_layer
from riffle8.models.encoder_trial import verify_layer
from riffle8.models.planned_forward import PlannedForward, require_plain_stack
from riffle8.models.projections import shared_weights
from riffle8.runtime.encoder_graphs import EncoderGraphs, Padding
from riffle8.runtime.watch import first_not_stock, why_not_stock

_RECORDED = ("output_hidden_states", "output_attentions")


class _Plan(NamedTuple):
    twin: Any
    layers: list[list[Sublayer] | str]  # or why one is called
    graphs: EncoderGraphs | str  # or why there are none
    parameters: list[Tensor]
    defaults: dict[str, Any]  # from the configuration, which is slow to read


class FusedEncoder(PlannedForward[_Plan]):
    """Pickles of whole models name this class."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack, plan = self.model, self.plan_for_call()
        given = dict(zip(parameter_names(self._class), args, strict=False), **kwargs)
        # Any mistake in the call is left to transformers.
        if plan is None or len(given) != len(args) + len(kwargs) or not self._takes(plan, given):
            return self._class.forward(stack, *args, **kwargs)
        if isinstance(plan.graphs, str):
            return self._class.forward(plan.twin, **given)
        return plan.graphs({name: each for name, each in given.items() if each is not None})

    def _takes(self, plan: _Plan, given: dict[str, Any]) -> bool:
        for name in _RECORDED:
            if plan.defaults[name] if given.get(name) is None else given[name]:
                return False
        if given.get("is_causal"):
            return False
        # Fused kernels promote no types, and record no gradients.
        tensors = itertools.chain(plan.parameters, given.values())
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
            return False
        return not torch.is_autocast_enabled(plan.parameters[0].device.type)

    def make_plan(self, stack: Any) -> _Plan:
        config, family = stack.config, ENCODER_FAMILIES[type(stack).__name__]
        parameters = require_plain_stack(stack)
        device = parameters[0].device
        require(all(each.device == device for each in parameters), "it lies on several devices")
        require(device.type in ("cpu", "cuda"), f"riffle8 has no kernels for {device.type}")
        is_decoder = any(getattr(config, each, False) for each in ("is_decoder", "is_causal"))
        require(not is_decoder, "it is set up as a decoder")
        implementation = attention_implementation(config)
        require(implementation in PAGED_IMPLEMENTATIONS, f"it uses {implementation}")
        like = torch.empty(0, config.hidden_size, dtype=parameters[0].dtype, device=device)
        clamps = family.clamps_float16 and like.dtype is torch.float16
        require(not clamps, "it clamps its float16 results")

        *owners, name = find_path(stack, family.layers).split(".")
        twin = holder = bare_copy(stack)
        for each in owners:
            owner = getattr(holder, each)
            require(not (reason := why_not_stock(owner)), f"{each} {reason}")
            own_children(holder)[each] = holder = bare_copy(owner)

        modules, shared = list(getattr(holder, name)), shared_weights(stack)
        layers: list[list[Sublayer] | str] = []
        returns_tuple = False
        for module in modules:
            try:
                returns_tuple = verify_layer(module, family, config)
                layers.append(read_layer(module, family, like, shared))
            except NotFusableError as reason:
                layers.append(str(reason))

        own_children(holder)[name] = joined = nn.ModuleList()
        traits = {"implies_causal_mask": implementation == "sdpa", "returns_tuple": returns_tuple}
        pairs = zip(modules, layers, strict=True)
        for is_called, run in itertools.groupby(pairs, lambda pair: isinstance(pair[1], str)):
            own, read = zip(*run, strict=True)
            sublayers = [] if is_called else list(itertools.chain.from_iterable(read))
            joined.extend(own if is_called else [Encoder(own, sublayers, like.dtype, **traits)])
        graphs: EncoderGraphs | str | None = _obstacle_to_graphs(stack, joined)
        if graphs is None:
            mask_dtype = torch.bool if implementation == "sdpa" else like.dtype
            forward = functools.partial(type(stack).forward, twin)
            padding = Padding(mask_dtype, _most_tokens(stack)) if family.ignores_padding else None
            graphs = EncoderGraphs(forward, config.hidden_size, padding, device)
        defaults = {each: getattr(config, each, False) for each in _RECORDED}
        return _Plan(twin, layers, graphs, parameters, defaults)

    def explain(self, plan: _Plan) -> Iterator[tuple[str, str]]:
        path = ENCODER_FAMILIES[self._class.__name__].layers
        for index, layer in enumerate(plan.layers):
            report = f"not fused, because {layer}"
            if not isinstance(layer, str):
                norms = "each residual sum, LayerNorm and quantizer are one kernel"
                report = "\n".join((*(str(each.part) for each in layer), norms))
            yield f"{path}.{index}", report
        if isinstance(plan.graphs, str):
            yield path, f"small inputs: not captured, because {plan.graphs}"
        elif plan.graphs.failure:
            yield path, f"small inputs: some were not captured, because {plan.graphs.failure}"
        else:
            yield path, "small inputs: captured and replayed"


def _most_tokens(stack: Any) -> int:
    """RoBERTa and MPNet count positions from past their padding token."""
    positions = stack.embeddings.position_embeddings
    return len(positions.weight) - (
        0 if positions.padding_idx is None else positions.padding_idx + 1
    )


def _obstacle_to_graphs(stack: nn.Module, joined: nn.ModuleList) -> str | None:
    if reason := first_not_stock(stack):
        return reason
    if not all(isinstance(each, Encoder) for each in joined):
        return "a layer is called"
    if not all(each.keeps_rows_apart for each in joined):
        return "a projection is called, or shares a scale among tokens"
    return None
