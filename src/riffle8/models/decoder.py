"""The one decoder, which runs the whole stack of any family that has a row."""

import itertools
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import DynamicCache

from riffle8.blocks import ceil_div
from riffle8.compat.transformers_internals import attention_implementation
from riffle8.models.attention import PAGED_IMPLEMENTATIONS, Attention
from riffle8.models.call import Call, Place, require
from riffle8.models.families import Family
from riffle8.models.projections import shared_weights
from riffle8.models.stages import Block, StageMaker
from riffle8.runtime.cache import is_default, is_pageable
from riffle8.runtime.step import Step
from riffle8.runtime.watch import why_not_stock

PIECE_ROWS = 16384  # tokens of all sequences together; products are at full speed long before
_MASK_FUNCTIONS = {
    "full_attention": "create_causal_mask",
    "sliding_attention": "create_sliding_window_causal_mask",
    "chunked_attention": "create_chunked_causal_mask",
    "linear_attention": "create_recurrent_attention_mask",
    "indexed_attention": "create_compression_mask",
}


class Decoder:
    """Making one merges the layers' projections. It holds the stack's modules, not the stack."""

    def __init__(self, stack: Any, family: Family, mixer_fault: str | None = None) -> None:
        self._family, self._config = family, stack.config
        self._source = sys.modules[type(stack).__module__]
        layers = list(stack.layers)[: stack.config.num_hidden_layers]
        self._places = [_place(stack.config, family, index) for index in range(len(layers))]
        unknown = {each.kind for each in self._places} - _MASK_FUNCTIONS.keys()
        require(not unknown, f"it has layers of {', '.join(unknown)}")

        weight = next(each for each in stack.embed_tokens.parameters() if each.dim() == 2)
        self.like = torch.empty(
            0, stack.config.hidden_size, dtype=weight.dtype, device=weight.device
        )
        shares_keys = any(getattr(each, "is_kv_shared_layer", False) for each in stack.modules())
        maker = StageMaker(family, self.like, shared_weights(stack), shares_keys, mixer_fault)
        self.layers = [maker.stages(*each) for each in zip(layers, self._places, strict=True)]
        self._final_norm = maker.norm(stack, family.final_norm)

        fused = [isinstance(s[0], Block) and isinstance(s[0].part, Attention) for s in self.layers]
        self._paged = list(itertools.compress(self._places, fused))
        self._called_kinds = {each.kind for each in self._places if each not in self._paged}
        self._implementation = attention_implementation(stack.config)
        # A hook would see each piece, where it expects the whole prompt.
        self._is_observed = any(why_not_stock(each, ("peft",)) for each in stack.layers.modules())

    def __call__(
        self,
        stack: Any,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
        per_layer_inputs: Tensor | None = None,
        quantizes_cache: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """The last hidden states, and the cache."""
        x = stack.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if self._family.per_layer_extras and vars(stack).get("hidden_size_per_layer_input"):
            if per_layer_inputs is None:
                per_layer_inputs = stack.get_per_layer_inputs(input_ids, x)
            per_layer_inputs = stack.project_per_layer_inputs(x, per_layer_inputs)
        x = self._scale_embeddings(stack, x)
        if use_cache and cache is None:
            cache = DynamicCache(config=self._config)
        past = self._length_of(cache)
        if position_ids is None:
            position_ids = (torch.arange(x.shape[1], device=x.device) + past)[None]
        position_ids, angles = self._angles(stack, x, position_ids)
        options["use_cache"] = use_cache
        call = Call(x.dtype, cache, past, None, position_ids, {}, angles, options, per_layer_inputs)
        call.quantizes_cache = quantizes_cache and is_default(cache)
        if call.quantizes_cache and _is_padding_mask(attention_mask, x, past):
            call.is_text = attention_mask.to(x.device, torch.bool)

        pieces = min(ceil_div(x.shape[:2].numel(), PIECE_ROWS), x.shape[1] // 2)
        if pieces > 1 and self._can_split(x, attention_mask, call):
            return self._run_in_pieces(x, attention_mask, call, pieces), cache
        call.step = self._step(x, attention_mask, call)
        call.masks = self._masks(x, attention_mask, call)
        return self._run(x, call), cache

    @property
    def paged_layers(self) -> int:
        return len(self._paged)

    def _run(self, x: Tensor, call: Call) -> Tensor:
        residual = None
        for layer in self.layers:
            for stage in layer:
                x, residual = stage(x, residual, call)
        return self._final_norm(x, residual, None)[0].values

    def _scale_embeddings(self, stack: Any, x: Tensor) -> Tensor:
        kind = self._family.embedding
        if kind == "multiplied":
            return x * stack.embedding_multiplier
        if kind == "root_of_width" and self._config.mup_enabled:
            return x * self._config.hidden_size**0.5
        return self._final_norm.alone(x) if kind == "normed" else x

    def _length_of(self, cache: Any) -> int | Tensor:
        attending = (each.number for each in self._places if each.kind != "linear_attention")
        # Continuous batching's caches have no one length. Positions and masks come with them.
        has_length = hasattr(cache, "get_seq_length")
        length = cache.get_seq_length(next(attending, 0)) if has_length else 0
        # A static cache counts in place, as soon as the first layer has run.
        is_live = isinstance(length, Tensor) and not hasattr(cache, "step")
        return length.clone() if is_live else length  # type: ignore[union-attr]

    def _angles(
        self, stack: Any, x: Tensor, positions: Tensor
    ) -> tuple[Tensor | None, dict[Hashable, Any]]:
        """The positions in the text, if known, and the angles that the layers take."""
        in_text: Tensor | None = positions
        if self._family.position_axes > 1:
            # Of four axes, the first is the text's own.
            positions = positions.expand(4, -1, -1) if positions.dim() == 2 else positions
            in_text, positions = positions[0] if len(positions) == 4 else None, positions[-3:]
        wanted, kind = {each.angles for each in self._places} - {None}, self._family.angles
        if kind == "by_theta":
            rotaries = {
                each.config.rope_parameters["rope_theta"]: each for each in stack.rotary_embs
            }
            return in_text, {theta: rotaries[theta](x, positions) for theta in wanted}
        if kind == "by_layer_type":
            return in_text, {each: stack.rotary_emb(x, positions, each) for each in wanted}
        return in_text, {each: stack.rotary_emb(x, positions) for each in wanted}

    def _step(self, x: Tensor, mask: Any, call: Call) -> Step | None:
        cache, is_padding = call.cache, isinstance(mask, Tensor) and mask.dim() == 2
        if x.shape[1] != 1 or self._implementation not in PAGED_IMPLEMENTATIONS:
            return None
        if step := getattr(cache, "step", None):
            step.plan = self
            # A vision model spells the masks out before its text half sees them.
            return None if is_padding and mask is not step.model_mask else step
        if not (is_default(cache) and isinstance(call.past, int) and call.past):
            return None
        if mask is not None and not _is_padding_mask(mask, x, call.past):
            return None
        layers = [cache.layers[each.number] for each in self._paged if each.number < len(cache)]
        are_alike = all(is_pageable(each) and each.get_seq_length() == call.past for each in layers)
        is_whole = len(layers) == len(self._paged)
        return Step.at(call.past, mask, x.device) if are_alike and is_whole else None

    def _masks(self, x: Tensor, mask: Any, call: Call) -> dict[str, Any]:
        """All before the first layer runs, as they depend on the cache's length."""
        if isinstance(mask, dict):
            return mask
        kinds = self._called_kinds if call.step else {each.kind for each in self._places}
        arguments = self._config, x, mask, call.cache
        return {
            kind: getattr(self._source, _MASK_FUNCTIONS[kind])(
                *arguments, position_ids=call.position_ids
            )
            for kind in kinds
        }

    def _can_split(self, x: Tensor, mask: Any, call: Call) -> bool:
        if self._is_observed or not is_default(call.cache) or not isinstance(call.past, int):
            return False
        if any(isinstance(each, Tensor) for each in call.options.values()):
            return False
        # A later piece would miss what a cache has forgotten, and the whole prompt would not.
        pairs = zip(self._places, call.cache.is_sliding, strict=False)
        if any(slides and place.kind == "full_attention" for place, slides in pairs):
            return False
        return mask is None or _is_padding_mask(mask, x, call.past)

    def _run_in_pieces(self, x: Tensor, mask: Tensor | None, whole: Call, pieces: int) -> Tensor:
        """So that the memory for activations does not grow with the prompt."""
        result, tokens = torch.empty_like(x), x.shape[1]
        # Given a mask, torch's attention is several times slower.
        needs_no_mask = (
            x.is_cuda
            and self._implementation == "sdpa"
            and "full_attention" not in self._called_kinds
            and (mask is None or bool(mask.all()))
        )
        for start, end in itertools.pairwise(each * tokens // pieces for each in range(pieces + 1)):
            call, piece = whole.piece(start, end), x[:, start:end]
            length = int(whole.past) + end
            call.masks = self._masks(piece, None if mask is None else mask[:, :length], call)
            if needs_no_mask and call.masks.get("full_attention") is not None:
                call.masks["full_attention"] = causal_lower_right(end - start, length)
            result[:, start:end] = self._run(piece, call)
        return result


def _is_padding_mask(mask: Any, x: Tensor, past: int | Tensor) -> bool:
    return getattr(mask, "shape", None) == (len(x), past + x.shape[1])


def _place(config: Any, family: Family, index: int) -> Place:
    kind = "full_attention"
    if family.windows == "by_layer":
        kind = config.layer_types[index]
    elif family.windows == "all" and getattr(config, "sliding_window", None) is not None:
        kind = "sliding_attention"
    if family.angles == "by_theta":
        return Place(index, kind, config.layer_rope_theta[index] or None)
    if family.angles == "none" or (family.angles == "in_windows" and kind != "sliding_attention"):
        return Place(index, kind, None)
    return Place(index, kind, kind if family.angles == "by_layer_type" else "shared")
