"""From a model's tensor-parallel plan to the slice of each tensor that one rank keeps."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from riffle8.nn.expert_weights import holds_experts, why_not_gated_mlps
from riffle8.nn.linear import Linear
from riffle8.nn.parallel import layers
from riffle8.nn.parallel.ranks import Ranks
from riffle8.nn.parallel.sampling import GenerateInStep
from riffle8.ops.cuts import Cut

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
    exchanges: dict[nn.Module, tuple[type[layers.Exchanging], int]] = field(default_factory=dict)
    attributes: dict[nn.Module, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    def connect(self, model: nn.Module) -> None:
        """Make the layers, whose parameters have been cut, act as the whole ones."""
        for module, attributes in self.attributes.items():
            vars(module).update(attributes)
        for module, (kind, whole_size) in self.exchanges.items():
            layers.mix_in(module, kind, self.ranks, whole_size)
        if hasattr(model, "generation_config") and hasattr(type(model), "generate"):
            vars(model)["generate"] = GenerateInStep(model, self.ranks)


def plan_sharding(model: nn.Module, ranks: Ranks) -> Sharding:
    """It looks only at shapes, so all ranks refuse a model alike, and none is left waiting."""
    if layers.is_sharded(model):
        raise ValueError("the model is already parallelized")
    planner = _Planner(model, ranks)
    planner.visit("", model)
    planner.cut_embedding()
    planner.check_ties()
    return planner.sharding


class _Planner:
    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.sharding, self._model, self._ranks = Sharding(ranks), model, ranks
        self._plan = dict(getattr(model, "tp_plan", None) or {})
        if not any(style.startswith("rowwise") for style in self._plan.values()) and not any(
            map(holds_experts, model.modules())
        ):
            raise ValueError(f"{type(model).__name__} has no tensor-parallel plan (tp_plan)")

    def visit(self, name: str, module: Any) -> None:
        if holds_experts(module):  # whatever the plan says of them
            return self._cut_experts(name, module)
        members = (*module._modules.items(), *module._parameters.items())
        paths = {key: f"{name}.{key}".lstrip(".") for key, each in members if each is not None}
        styles = {key: style for key, path in paths.items() if (style := self._style(path))}
        if not styles and type(module).__name__ == "DeepseekV3Attention":
            styles = {key: style for key, style in _LATENT_ATTENTION.items() if key in paths}
        parts = self._merged_parts(module, styles)
        for key in parts:  # the plan gathers these, as it cannot split them by their parts
            styles |= {key: "colwise", _MERGED[key]: "rowwise"}
        key_heads = self._key_heads(name, module) if "colwise" in styles.values() else None
        for key, style in styles.items():
            if style not in _WHOLE:
                self._cut(paths[key], module, key, style, parts.get(key), key_heads)
        if "qkv_proj" in parts and key_heads is not None:
            heads = module.config.num_attention_heads // self._ranks.count
            self.sharding.attributes[module] |= {
                "config": _OwnHeads(module.config, heads),
                "num_key_value_heads": len(key_heads.own),
            }
        for key, child in module.named_children():
            self.visit(paths[key], child)

    def _style(self, path: str) -> str | None:
        return self._plan.get(path) or self._plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", path))

    def _merged_parts(self, module: Any, styles: dict[str, str]) -> dict[str, tuple[int, ...]]:
        """The sizes of the parts of each merged projection."""
        parts: dict[str, tuple[int, ...]] = {}
        for key, taker in _MERGED.items():
            if (styles.get(key), styles.get(taker)) != (
                "colwise_gather_output",
                "rowwise_split_input",
            ):
                continue
            merged, last = (_linear(key, getattr(module, each)) for each in (key, taker))
            size, rest = last.in_features, merged.out_features - last.in_features
            if key == "gate_up_proj" and rest == size:
                parts[key] = (size, size)
            elif rest == 2 * getattr(module, "num_key_value_heads", 0) * getattr(
                module, "head_dim", 0
            ):
                parts[key] = (size, rest // 2, rest // 2)
        return parts

    def _key_heads(self, name: str, module: Any) -> "_KeyHeads | None":
        """For attention, whose heads must stay whole. Too few key heads are repeated."""
        output = next(filter(None, map(module._modules.get, ("o_proj", "out_proj", "dense"))), None)
        size = getattr(module, "v_head_dim", None) or getattr(module, "head_dim", None)
        size = size or getattr(module, "head_size", None)
        if not (isinstance(output, nn.Linear) and isinstance(size, int)):
            return None
        heads, rank, count = output.in_features // size, self._ranks.rank, self._ranks.count
        own_heads = self._share(heads, f"the {heads} attention heads of {name}")
        total = heads // getattr(module, "num_key_value_groups", 1)
        if total < count and count % total == 0:
            self.sharding.attributes[module]["num_key_value_groups"] = len(own_heads)
            return _KeyHeads(total, range(rank * total // count, rank * total // count + 1))
        return _KeyHeads(total, self._share(total, f"the {total} key-value heads of {name}"))

    def _cut(
        self,
        path: str,
        parent: nn.Module,
        key: str,
        style: str,
        parts: tuple[int, ...] | None,
        key_heads: "_KeyHeads | None",
    ) -> None:
        member = getattr(parent, key)
        if style == "embedding_rowwise" and isinstance(member, nn.Embedding):
            return  # the input embedding is cut last, and any other stays whole
        if style == "colwise" and isinstance(member, nn.Parameter) and member.dim() == 1:
            own = self._share(len(member), f"the {len(member)} elements of {path}")
            self.sharding.cuts[parent, key] = Cut(-1, len(member), (own,))
        elif style == "colwise":
            runs, start = [], 0
            for index, size in enumerate(parts or (_linear(path, member).out_features,)):
                if key_heads is not None and (key in ("k_proj", "v_proj") or index > 0):
                    own = key_heads.rows(size)
                else:
                    own = self._share(size, f"the {size} outputs of {path}")
                runs.append(range(start + own.start, start + own.stop))
                start += size
            self._cut_outputs(member, Cut(-2, start, tuple(runs)))
        elif style == "colwise_gather_output":
            size = _linear(path, member).out_features
            if size >= self._ranks.count:
                self._cut_outputs(member, Cut(-2, size, (self._ranks.share(size),)))
                self.sharding.exchanges[member] = layers.GathersOutput, size
        elif style in ("rowwise", "rowwise_split_input"):
            size = _linear(path, member).in_features
            own = self._share(size, f"the {size} inputs of {path}")
            self.sharding.cuts[member, "weight"] = Cut(-1, size, (own,))
            self.sharding.attributes[member]["in_features"] = len(own)
            kind = layers.RowParallel if style == "rowwise" else layers.SplitsInput
            self.sharding.exchanges[member] = kind, size
        else:
            raise ValueError(
                f"the model's plan splits {path} as {style!r}, which riffle8 cannot do"
            )

    def _cut_outputs(self, layer: nn.Module, cut: Cut) -> None:
        self.sharding.cuts[layer, "weight"] = cut
        if layer._parameters.get("bias") is not None:
            self.sharding.cuts[layer, "bias"] = Cut(-1, cut.size, cut.runs)
        self.sharding.attributes[layer]["out_features"] = cut.length

    def _cut_experts(self, name: str, module: Any) -> None:
        if why_not_gated_mlps(module):
            return
        size = module.down_proj.shape[2]
        own = self._share(size, f"the {size} intermediate channels of {name}")
        up = range(size + own.start, size + own.stop)
        self.sharding.cuts[module, "gate_up_proj"] = Cut(-2, 2 * size, (own, up))
        self.sharding.cuts[module, "down_proj"] = Cut(-1, size, (own,))
        self.sharding.attributes[module]["intermediate_dim"] = len(own)
        self.sharding.exchanges[module] = layers.SumsOutput, size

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
            self.sharding.exchanges[embedding] = layers.EmbedsOwnTokens, size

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

    def _share(self, size: int, what: str) -> range:
        if size % self._ranks.count:
            raise ValueError(f"{what} cannot be split evenly among {self._ranks.count} ranks")
        return self._ranks.share(size)


@dataclass(frozen=True)
class _KeyHeads:
    total: int
    own: range

    def rows(self, size: int) -> range:
        """This rank's, of a projection to all the heads."""
        return range(self.own.start * size // self.total, self.own.stop * size // self.total)


class _OwnHeads:
    """The model's configuration, as attention that slices a merged projection by it must see it."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)

    def __copy__(self) -> Any:
        config = copy.copy(self._config)
        vars(config)["num_attention_heads"] = self.num_attention_heads
        return config


def _linear(path: str, layer: Any) -> nn.Linear:
    if getattr(type(layer), "forward", None) not in (nn.Linear.forward, Linear.forward):
        raise ValueError(
            f"{path} is a {type(layer).__module__}.{type(layer).__name__}, and only plain linear "
            "layers can be split"
        )
    return layer
