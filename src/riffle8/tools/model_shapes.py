"""The products that a model runs, from its configuration alone."""

import fnmatch
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch

from riffle8.blocks import ceil_div, resolve_block, round_up
from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.formats import read_description
from riffle8.checkpoints.skeleton import model_class, read_config
from riffle8.checkpoints.source import Place, Source
from riffle8.compat.transformers_internals import build_model
from riffle8.convert.linear_weights import find_weights
from riffle8.convert.scheme import Scheme
from riffle8.formats import FLOAT_DTYPES, resolve_format
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import kernel_dtype
from riffle8.ops.storage import best_layout
from riffle8.tools.profile.workload import Workload

# Fusion recognizes these by running them, which needs weights. Without, names have to do.
_MERGED = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class LayerShape:
    n: int
    k: int
    scheme: Scheme
    dtype: torch.dtype  # of its input and its output
    has_bias: bool

    def workload(self, m: int, device: torch.device) -> Workload:
        """Its product with `m` rows of floats."""
        scheme, rule = self.scheme, self.scheme.inputs
        format = resolve_format(scheme.dtype, fnuz=False)
        is_static = rule is not None and (scheme.static or rule.scale is not None)
        return Workload(
            m,
            self.n,
            self.k,
            w_dtype=format.in_dialect(fnuz=capabilities_of(device).fnuz).dtype,
            x_dtype=self.dtype,
            w_block=scheme.block,
            x_block="row" if rule is None or is_static else rule.block,
            out_dtype=self.dtype,
            bias_dtype=self.dtype if self.has_bias else None,
            weight_only=rule is None,
            static=is_static,
            zero_point=rule is not None and rule.has_zero_point,
            rotation=None if rule is None else scheme.rotation,
        )


def model_projections(
    name: Place,
    scheme: Scheme,
    device: torch.device,
    *,
    dtype: torch.dtype | None = None,
    fuse: bool = True,
    shards: int = 1,
    trust_remote_code: bool = False,
) -> list[LayerShape]:
    """The distinct linear layers of the model, as `load` would leave them on one of `shards` GPUs.

    scheme: for a float checkpoint. An 8-bit one keeps its own.
    """
    name = Source.of(name)
    folder = find_folder(name, weights=False)
    config, description = read_config(folder, name, trust_remote_code), read_description(folder)
    if dtype is None:
        dtype = kernel_dtype(config.dtype) if config.dtype in FLOAT_DTYPES else torch.bfloat16
    with torch.device("meta"):
        model = build_model(model_class(config, name, trust_remote_code), config, dtype)
    heads = getattr(config.get_text_config(), "num_attention_heads", shards)
    if heads % shards:
        raise ValueError(f"the {heads} attention heads of {name} cannot be split {shards} ways")
    plan = getattr(config.get_text_config(), "base_model_tp_plan", None) or {}
    if shards > 1 and not plan:
        raise ValueError(f"transformers has no tensor-parallel plan for {name}; pass --shape")

    siblings: dict[str, dict[str, LayerShape]] = defaultdict(dict)
    for group in find_weights(model, (), head=scheme.head):
        own = scheme if description is None else description.scheme_of([group.name])
        if own is not None:
            parent, _, child = group.name.rpartition(".")
            n, k = group.as_matrix(group.weight).shape
            whole = LayerShape(n, k, own, dtype, group.layers[0].bias is not None)
            styles = (plan[each] for each in plan if fnmatch.fnmatch(group.name, f"*{each}"))
            style = next(styles, "")
            siblings[parent][child] = _shard(whole, style, shards, model.get_submodule(parent))

    found: list[LayerShape] = []
    for parent, children in siblings.items():
        names = _MERGED.get(parent.rpartition(".")[2], ())
        parts = [children[each] for each in names if each in children]
        are_alike = len({replace(part, n=0) for part in parts}) == 1
        if fuse and len(parts) == len(names) and are_alike:
            found.append(_merged(parts, device))
            found += (each for child, each in children.items() if child not in names)
        else:
            found += children.values()
    if not found:
        raise ValueError(f"{name} has no linear layers that would be 8-bit")
    return list(dict.fromkeys(found))


def _shard(whole: LayerShape, style: str, shards: int, parent: Any) -> LayerShape:
    if "colwise" in style:
        # Where there are fewer heads than shards, each shard holds a whole one.
        head = min(getattr(parent, "head_dim", 1), whole.n)
        return replace(whole, n=max(ceil_div(whole.n, shards), head))
    if "rowwise" in style:
        return replace(whole, k=ceil_div(whole.k, shards))
    return whole


def _merged(parts: list[LayerShape], device: torch.device) -> LayerShape:
    """As `nn.fusion.merge` joins them: each starts on a tile and a block, and keeps its scales."""
    first = parts[0]
    block = "row" if first.scheme.block == "tensor" else first.scheme.block
    tile_rows = best_layout(capabilities_of(device)).tile_rows
    step = math.lcm(tile_rows, resolve_block(block, (first.n, first.k))[0])
    n = sum(round_up(part.n, step) for part in parts[:-1]) + parts[-1].n
    return replace(first, n=n, scheme=replace(first.scheme, block=block))
