"""From a model's tensor-parallel plan to the slice of each tensor that one rank keeps."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from riffle8.compat.modules import own_children, own_parameters
from riffle8.convert.expert_weights import holds_experts, stack_forms, why_not_convertible
from riffle8.models import sharded_layers
from riffle8.nn.linear import Linear
from riffle8.ops.cuts import Cut
from riffle8.ops.ranks import Ranks
from riffle8.parallel.heads import HeadShare
from riffle8.parallel.sampling import GenerateInStep

# These differ from a whole layer only in how gradients flow.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "local_params", "mla_kv_a_proj")
# Older releases of transformers leave DeepSeek-V3's attention out of its plan.
_LATENT_ATTENTION = {
    "q_proj": "colwise",
    "q_b_proj": "colwise",
    "kv_b_proj": "colwise",
    "o_proj": "rowwise",
}
# A merged projection, and the layer that takes its results.
_MERGED = {"qkv_proj": "o_proj", "gate_up_proj": "down_proj"}


@dataclass
class Sharding:
    ranks: Ranks
    cuts: dict[tuple[nn.Module, str], Cut] = field(default_factory=dict)  # by parameter
    exchanges: dict[nn.Module, tuple[type[sharded_layers.Exchanging], int]] = field(
        default_factory=dict
    )
    attributes: dict[nn.Module, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    zeroed: list[tuple[nn.Module, str]] = field(default_factory=list)  # another rank adds these

    def connect(self, model: nn.Module) -> None:
        """Make the layers, whose parameters have been cut, act as the whole ones."""
        for module, attributes in self.attributes.items():
            vars(module).update(attributes)
        for module, name in self.zeroed:
            bias = module.get_parameter(name)
            setattr(module, name, nn.Parameter(torch.zeros_like(bias), bias.requires_grad))
        for module, (kind, whole_size) in self.exchanges.items():
            sharded_layers.mix_in(module, kind, self.ranks, whole_size)
        for module in model.modules():
            if hasattr(type(module), "resize_token_embeddings"):
                vars(module)["resize_token_embeddings"] = _refuse_resizing
        if hasattr(model, "generation_config") and hasattr(type(model), "generate"):
            vars(model)["generate"] = GenerateInStep(model, self.ranks)


def _refuse_resizing(*args: Any, **kwargs: Any) -> None:
    raise ValueError("the model holds only one rank's share; resize it before r8.parallelize")


def plan_sharding(model: nn.Module, ranks: Ranks) -> Sharding:
    """It looks only at shapes, so all ranks refuse a model alike, and none is left waiting."""
    if sharded_layers.is_sharded(model):
        raise ValueError("the model is already parallelized")
    planner = _Planner(model, ranks)
    planner.visit("", model)
    planner.check_plan_applies()
    planner.cut_embedding()
    planner.check_ties()
    return planner.sharding


class _Planner:
    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.sharding, self._model, self._ranks = Sharding(ranks), model, ranks
        self._plan = dict(getattr(model, "tp_plan", None) or {})
        self._is_planned = False  # whether the plan names any module
        has_experts = any(map(_are_known_experts, model.modules()))
        if not (has_experts or any(style.startswith("rowwise") for style in self._plan.values())):
            raise ValueError(f"{type(model).__name__} has no tensor-parallel plan (tp_plan)")

    def visit(self, name: str, module: Any) -> None:
        members = own_children(module) | own_parameters(module)
        paths = {key: f"{name}.{key}".lstrip(".") for key in members if members[key] is not None}
        # Plans differ on experts, and newer ones leave them out, so none is asked about them.
        experts = {key for key, child in module.named_children() if holds_experts(child)}
        styles = {key: self._style(path) for key, path in paths.items() if key not in experts}
        self._is_planned |= any(styles.values())
        if type(module).__name__ == "DeepseekV3Attention" and styles["o_proj"] is None:
            styles = {key: _LATENT_ATTENTION.get(key) for key in paths}
        parts = _merged_parts(module, styles)
        for key in parts:
            styles |= {key: "colwise", _MERGED[key]: "rowwise"}
        heads = HeadShare.of(name, module, self._ranks) if "colwise" in styles.values() else None
        if heads is not None:
            self.sharding.attributes[module] |= heads.attributes(module, is_merged=bool(parts))

        for key, style in styles.items():
            if style is not None and style not in _WHOLE:
                self._cut(paths[key], module, key, style, parts.get(key), heads)
        if heads is not None:
            self._check_heads_are_cut(name, module, heads)
        for key, child in module.named_children():
            if key not in experts:
                self.visit(paths[key], child)
            elif _are_known_experts(child):
                self._cut_experts(paths[key], child)

    def check_plan_applies(self) -> None:
        if self._plan and not self._is_planned:
            raise ValueError(
                f"the tensor-parallel plan names no module of this {type(self._model).__name__}; "
                "parallelize the transformers model itself, not a wrapper around it"
            )

    def _check_heads_are_cut(self, name: str, attention: Any, heads: HeadShare) -> None:
        counts = (heads.all_keys, heads.queries * self._ranks.count)
        for key, parameter in attention.named_parameters():
            owner, _, own_name = key.rpartition(".")
            module = attention.get_submodule(owner)
            if (module, own_name) in self.sharding.cuts or isinstance(module, nn.Linear):
                continue
            # A child's vector is a norm's gain, whatever its length.
            may_be_by_head = parameter.dim() > (0 if module is attention else 1)
            if may_be_by_head and len(parameter) in counts and self._ranks.count > 1:
                raise ValueError(
                    f"{name}.{key} has a part for each head, which the model's plan does not split"
                )

    def _style(self, path: str) -> str | None:
        return self._plan.get(path) or self._plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", path))

    def _cut(
        self,
        path: str,
        parent: nn.Module,
        key: str,
        style: str,
        parts: tuple[int, ...] | None,
        heads: HeadShare | None,
    ) -> None:
        member = getattr(parent, key)
        if style == "embedding_rowwise" and isinstance(member, nn.Embedding):
            return  # the input embedding is cut last, and any other stays whole
        if style == "colwise" and isinstance(member, nn.Parameter) and member.dim() == 1:
            own = self._ranks.even_share(len(member), f"the {len(member)} elements of {path}")
            self.sharding.cuts[parent, key] = Cut(-1, len(member), (own,))
        elif style == "colwise":
            runs, start = [], 0
            for index, size in enumerate(parts or (_linear(path, member).out_features,)):
                if heads is not None and (key in ("k_proj", "v_proj") or index > 0):
                    own = heads.key_rows(size)
                else:
                    own = self._ranks.even_share(size, f"the {size} outputs of {path}")
                runs.append(range(start + own.start, start + own.stop))
                start += size
            self._cut_outputs(member, Cut(-2, start, tuple(runs)))
        elif style == "colwise_gather_output":
            size = _linear(path, member).out_features
            if size >= self._ranks.count:
                self._cut_outputs(member, Cut(-2, size, (self._ranks.share(size),)))
                self.sharding.exchanges[member] = sharded_layers.GathersOutput, size
        elif style in ("rowwise", "rowwise_split_input"):
            size = _linear(path, member).in_features
            own = self._ranks.even_share(size, f"the {size} inputs of {path}")
            self.sharding.cuts[member, "weight"] = Cut(-1, size, (own,))
            self.sharding.attributes[member]["in_features"] = len(own)
            kind = sharded_layers.RowParallel if style == "rowwise" else sharded_layers.SplitsInput
            self.sharding.exchanges[member] = kind, size
        else:
            raise ValueError(
                f"the model's plan splits {path} as {style!r}, which riffle8 cannot do"
            )

    def _cut_outputs(self, layer: nn.Module, cut: Cut) -> None:
        self.sharding.cuts[layer, "weight"] = cut
        if own_parameters(layer).get("bias") is not None:
            self.sharding.cuts[layer, "bias"] = Cut(-1, cut.size, cut.runs)
        self.sharding.attributes[layer]["out_features"] = cut.length

    def _cut_experts(self, name: str, module: Any) -> None:
        (first, form), (down, down_form) = stack_forms(module).items()
        size, cuts = module.down_proj.shape[1 if form.transposed else 2], self.sharding.cuts
        own = self._ranks.even_share(size, f"the {size} intermediate channels of {name}")
        if first == "up_proj":
            rows = Cut(-2, size, (own,))
        elif form.parts == 1:  # gate and up rows alternate
            rows = Cut(-2, 2 * size, (range(2 * own.start, 2 * own.stop),))
        else:
            rows = Cut(-2, 2 * size, (own, range(size + own.start, size + own.stop)))
        cuts[module, first] = form.turned_cut(rows)
        cuts[module, down] = down_form.turned_cut(Cut(-1, size, (own,)))
        if getattr(module, "has_bias", False):
            cuts[module, f"{first}_bias"] = Cut(-1, rows.size, rows.runs)
            self.sharding.zeroed += [(module, f"{down}_bias")] if self._ranks.rank else []
        self.sharding.attributes[module]["intermediate_dim"] = len(own)
        self.sharding.exchanges[module] = sharded_layers.SumsOutput, size

    def cut_embedding(self) -> None:
        """By vocabulary, as the head is, so that the two can stay tied."""
        getter = getattr(self._model, "get_input_embeddings", None)
        embedding = getter() if getter else None
        if not isinstance(embedding, nn.Embedding) or embedding.num_embeddings < self._ranks.count:
            return
        size = embedding.num_embeddings
        cut = Cut(-2, size, (self._ranks.share(size),))
        others = [
            each for each in self._holders()[id(embedding.weight)] if each[0] is not embedding
        ]
        if all(self.sharding.cuts.get(each) == cut for each in others):
            self.sharding.cuts[embedding, "weight"] = cut
            self.sharding.attributes[embedding]["padding_idx"] = None  # it acts only in training
            self.sharding.exchanges[embedding] = sharded_layers.EmbedsOwnTokens, size

    def check_ties(self) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        for holders in self._holders().values():
            if len(set(map(self.sharding.cuts.get, holders))) > 1:
                tied = " and ".join(f"{names[module]}.{key}" for module, key in holders)
                raise ValueError(
                    f"{tied} are one tensor, but the model's plan splits them differently"
                )

    def _holders(self) -> dict[int, list[tuple[nn.Module, str]]]:
        holders = defaultdict(list)
        for module in self._model.modules():
            for key, parameter in module.named_parameters(recurse=False):
                holders[id(parameter)].append((module, key))
        return holders


def _are_known_experts(module: nn.Module) -> bool:
    return holds_experts(module) and why_not_convertible(module) is None


def _merged_parts(module: Any, styles: dict[str, str | None]) -> dict[str, tuple[int, ...]]:
    """The sizes of the parts of each merged projection, which plans gather and do not split."""
    parts: dict[str, tuple[int, ...]] = {}
    for key, taker in _MERGED.items():
        is_gathered = styles.get(key) == "colwise_gather_output"
        if is_gathered and styles.get(taker) == "rowwise_split_input":
            size = _linear(taker, getattr(module, taker)).in_features
            key_size = getattr(module, "num_key_value_heads", 0) * getattr(module, "head_dim", 0)
            sizes = (size, size) if key == "gate_up_proj" else (size, key_size, key_size)
            if sum(sizes) == _linear(key, getattr(module, key)).out_features:
                parts[key] = sizes
    return parts


def _linear(path: str, layer: Any) -> nn.Linear:
    if getattr(type(layer), "forward", None) not in (nn.Linear.forward, Linear.forward):
        raise ValueError(
            f"{path} is a {type(layer).__module__}.{type(layer).__name__}, and only plain linear "
            "layers can be split"
        )
    return layer
