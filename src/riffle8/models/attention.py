"""Grouped-query attention. One token attends in riffle8's kernel, and so does a prompt on a CPU."""

import dataclasses
import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from riffle8.backends.reference.rotary import output_gates
from riffle8.compat.transformers_internals import attention_implementation
from riffle8.formats import FLOAT_DTYPES
from riffle8.models.call import (
    Call,
    NotFusableError,
    Operand,
    Place,
    cache_name,
    has_dropout,
    require,
)
from riffle8.models.families import Family
from riffle8.models.merge import Spans
from riffle8.models.norms import AddNorm, read_norm
from riffle8.models.projections import project
from riffle8.ops.attend import Scoring, Sight, attend
from riffle8.ops.prompt_attention import prompt_attention
from riffle8.ops.rotary import Angles, HeadInputs, rotary
from riffle8.ops.target import Target
from riffle8.problem import Heads
from riffle8.runtime.quantized_cache import add_in_8_bits, can_quantize, is_quantized
from riffle8.runtime.step import Step


class Attention:
    def __init__(
        self, module: Any, family: Family, place: Place, like: Tensor, shared: set[int]
    ) -> None:
        config = module.config
        require(getattr(config, "clip_qkv", None) is None, "it clamps its projections")
        require(module.is_causal, "it is not causal")
        require(not (module.training and has_dropout(module)), "it trains with dropout")
        self._module, self._family, self._place, self._device = module, family, place, like.device
        self._read_norms(like)
        names = [f"{each}_proj" for each in ("qkv", "q", "k", "v")]
        names = [each for each in names if getattr(module, each, None) is not None]
        self._inputs = project(module, names, shared)
        self._output = project(module, ["o_proj"], shared)

        self._implementation = attention_implementation(config)
        self._window = config.sliding_window if place.kind == "sliding_attention" else None
        self._chunk = config.attention_chunk_size if place.kind == "chunked_attention" else None
        self._rotates = {
            "always": True,
            "if_use_rope": getattr(module, "use_rope", True),
            "in_windows": self._window or getattr(config, "sliding_window", None) is None,
        }[family.rotates] and place.angles is not None
        self._options = {"dropout": 0.0, "scaling": module.scaling, "sliding_window": self._window}
        if family.softcap:
            self._options["softcap"] = module.attn_logit_softcapping
        if family.sinks:
            self._options["s_aux"] = module.sinks
        # transformers has no soft cap in sdpa.
        self._softcap = None if self._implementation == "sdpa" else self._options.get("softcap")

    def _read_norms(self, like: Tensor) -> None:
        module, offset = self._module, self._family.norm_offset
        norms = [getattr(module, name, getattr(module, "qk_norm", None)) for name in _HEAD_NORMS]
        self._head_norms: list[Tensor] = []
        self._wide_norms: list[AddNorm] = []
        self._heads = Heads(
            *(0, 0, module.head_dim, 0, 0, 0),
            pairs_neighbours=self._family.pairs_neighbours,
            gated=self._family.gated_attention,
        )
        if norms[0] is None:
            return
        if self._family.head_norms == "all_heads":
            self._wide_norms = [AddNorm(each, offset, like) for each in norms]
            return
        if hasattr(module, "v_norm"):
            norms.append(module.v_norm)
        try:
            read = [read_norm(each, offset, like, module.head_dim) for each in norms]
        except NotFusableError as reason:
            raise NotFusableError(f"a norm of its heads {reason}") from None
        require(len({each.eps for each in read}) == 1, "the norms of its heads differ")
        self._head_norms = [each.weight for each in read[:2]]
        self._heads = dataclasses.replace(
            self._heads,
            norm_eps=read[0].eps,
            norm_weight_offset=read[0].weight_offset,
            normalizes_values=len(read) == 3,
        )

    def target(self, call: Call) -> Target | None:
        return self._inputs.target

    def __call__(self, x: Operand, call: Call) -> Tensor:
        projected, spans = self._inputs(x, call.dtype)
        for norm, span in zip(self._wide_norms, spans, strict=False):
            part = projected.narrow(2, *span)
            part.copy_(norm.alone(part))
        heads = _laid_out(self._heads, spans, self._module.num_key_value_groups)
        inputs = HeadInputs(heads, self._angles(call), *self._head_norms)
        if call.step is None:
            attended = self._attend_to_prompt(projected, inputs, call)
        else:
            attended = self._attend_to_pages(projected, inputs, call, call.step)
        return self._output(Operand(attended), call.dtype)[0]

    def _attend_to_pages(
        self, projected: Tensor, inputs: HeadInputs, call: Call, step: Step
    ) -> Tensor:
        batch, heads, options = len(projected), inputs.heads, self._options
        layer, starts = call.cache.layers[self._module.layer_idx], step.starts
        # A cache that forgets makes a window even where the model has none.
        windows = self._window, getattr(layer, "sliding_window", None)
        if self._chunk is not None:
            starts = _once(call, "chunk starts", _chunk_starts, step, batch, self._chunk)
        counters = step.counters(batch * heads.query_heads)
        window = min(filter(None, windows), default=None)
        sight = Sight(step.position, counters, starts, step.mask, window, is_quantized(layer))

        query_scale = self._query_scale(call, 1)
        if query_scale is not None:
            query_scale = query_scale.view(-1).expand(batch).contiguous()
        scoring = Scoring(options["scaling"], self._softcap, options.get("s_aux"), query_scale)
        form = batch, heads.key_heads, heads.head_size, projected.dtype, projected.device
        return attend(projected, inputs, scoring, sight, step.table(layer, form))

    def _attend_to_prompt(self, projected: Tensor, inputs: HeadInputs, call: Call) -> Tensor:
        module, mask = self._module, call.masks[self._place.kind]
        queries, keys, values = rotary(projected, inputs)
        if (scale := self._query_scale(call, projected.shape[1])) is not None:
            queries *= scale[:, :, None, None]
        options = call.options | self._options | {"position_ids": call.position_ids}
        if call.quantizes_cache and can_quantize(call.cache, module.layer_idx):
            keys, values = add_in_8_bits(call.cache, module.layer_idx, keys, values, call.is_text)
        elif call.cache is not None:
            extras = {"kwargs": options} if cache_name(type(module)) == "cache" else {}
            keys, values = call.cache.update(keys, values, module.layer_idx, **extras)

        states = queries.transpose(1, 2), keys, values
        if isinstance(mask, CausalBias):
            y = F.scaled_dot_product_attention(*states, mask, scale=module.scaling, enable_gqa=True)
            y = y.transpose(1, 2)
        elif self._suits_own_kernel(queries, keys, mask, call):
            is_causal = mask is None and self._implementation == "sdpa"
            scoring = self._options.get("s_aux"), module.scaling, self._softcap
            y = prompt_attention(*states, mask, *scoring, is_causal)
        else:
            eager = sys.modules[type(module).__module__].eager_attention_forward
            function = ALL_ATTENTION_FUNCTIONS.get_interface(self._implementation, eager)
            y, _ = function(module, *states, mask, **options)
        y = y.reshape(queries.shape)
        if inputs.heads.gated:
            y = y * output_gates(projected, inputs.heads).sigmoid()
        return y.flatten(2)

    def _suits_own_kernel(self, queries: Tensor, keys: Tensor, mask: Any, call: Call) -> bool:
        """On a GPU torch's is as fast. So it is for one query, which fills one lane of ours."""
        if not queries.is_cpu or self._implementation not in PAGED_IMPLEMENTATIONS:
            return False
        if queries.shape[1] == 1 or keys.dtype != queries.dtype or "position_bias" in call.options:
            return False
        kinds = (torch.bool, queries.dtype) if self._implementation == "sdpa" else FLOAT_DTYPES
        return mask is None or (
            type(mask) is Tensor and mask.dtype in kinds and mask.shape[-1] == keys.shape[2]
        )

    def _angles(self, call: Call) -> Angles:
        if not self._rotates:
            return Angles()
        given, form = call.angles[self._place.angles], self._family.angle_form
        if form == "complex":
            given = _once(call, "angles", lambda: (given.real.clone(), given.imag.clone()))
        return Angles(*given, given[0].shape[-1] * (1 if form == "doubled" else 2))  # type: ignore[call-arg]

    def _query_scale(self, call: Call, tokens: int) -> Tensor | None:
        """`[batch or 1, tokens]` in float32. It makes attention sharper far into a text."""
        module, kind, at = self._module, self._family.query_scale, call.position_ids
        if kind == "by_position":
            rope = module.config.rope_parameters
            growth = rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"]
        elif kind == "by_length" and module.attn_temperature_tuning and not self._rotates:
            at = torch.arange(1, tokens + 1, device=self._device)[None] + call.past
            growth = module.floor_scale, module.attn_scale
        else:
            return None
        return _once(call, "query scale", _logarithmic_steps, at, *growth)

    def __str__(self) -> str:
        norms = "the heads' norms, " if self._head_norms else ""
        kernel = f"{norms}rotating, caching and attending are one kernel for one token"
        if self._implementation not in PAGED_IMPLEMENTATIONS:
            kernel = f"{norms}rotating is one kernel, and {self._implementation} attends"
        return f"{self._inputs.describe('q, k and v')}; {kernel}"


PAGED_IMPLEMENTATIONS = ("sdpa", "eager")  # whoever names another wants that one
_HEAD_NORMS = ("q_norm", "k_norm")


def _once(call: Call, key: Any, make: Any, *arguments: Any) -> Any:
    if key not in call.shared:
        call.shared[key] = make(*arguments)
    return call.shared[key]


def _logarithmic_steps(positions: Tensor, period: int, strength: float) -> Tensor:
    return (positions // period).float().log1p() * strength + 1


def _chunk_starts(step: Step, batch: int, chunk: int) -> Tensor:
    """Chunks are counted from the end of a sequence's padding."""
    padding = step.position.new_zeros(batch) if step.starts is None else step.starts
    return step.position - (step.position - padding) % chunk


@functools.cache
def _laid_out(heads: Heads, spans: Spans, group: int) -> Heads:
    """Without a projection for values, the keys' serves. A single one holds all three."""
    size, width = heads.head_size, sum(spans[-1])
    if len(spans) == 1:
        keys = width // (group + 2)
        spans = (0, group * keys), (group * keys, keys), (width - keys, keys)
    return dataclasses.replace(
        heads,
        query_heads=spans[0][1] // heads.query_stride,
        key_heads=spans[1][1] // size,
        key_start=spans[1][0],
        value_start=spans[-1][0],
        width=width,
    )
