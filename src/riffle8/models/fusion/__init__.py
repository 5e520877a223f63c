"""Running a transformers decoder layer in a few fused kernels, where that is shown to be equal.

`probe` and `recognize` find out what a layer computes, `merge` joins its projections, `blocks` runs
the result, and `layer` puts that in the place of the layer's `forward` for as long as it holds.
"""

from collections import Counter

from torch import nn

from riffle8.host_memory import release_freed_memory
from riffle8.nn.experts import Experts
from riffle8.nn.linear import Linear


def fuse_model(model: nn.Module) -> None:
    """Fuse each decoder layer of an already converted model, as far as it can be."""
    for _, layer in _candidates(model):
        from riffle8.models.fusion.layer import fuse_layer  # imports transformers

        fuse_layer(layer)
        release_freed_memory()


def explain_fusion(model: nn.Module) -> str:
    """What is fused in each decoder layer, and why the rest is not. Equal layers are grouped."""
    reports: dict[str, list[str]] = {}
    for name, layer in _candidates(model):
        from riffle8.models.fusion.layer import describe_layer

        reports.setdefault(describe_layer(layer), []).append(name)
    converted = sum(isinstance(module, Linear) for module in model.modules())
    lines = [f"{converted} linear layers have 8-bit weights"]
    if sparse := sum(isinstance(module, Experts) for module in model.modules()):
        lines.append(f"{sparse} layers of experts have 8-bit weights")
    for report, names in reports.items():
        others = f" and {len(names) - 1} more" if len(names) > 3 else ""
        lines.append(f"{names[0]}{others}" if others else ", ".join(names))
        lines += (f"  {line}" for line in report.splitlines())
    if not reports:
        lines.append(
            "nothing is fused: no layer has a self_attn and an mlp with 8-bit weights of its own"
        )
    return "\n".join(lines)


def _candidates(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Merging moves a weight, so one that two projections share rules their layers out."""
    uses = Counter(id(module.weight) for module in model.modules() if isinstance(module, Linear))
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if {"self_attn", "mlp"} <= layer._modules.keys()
        and {uses[id(each.weight)] for each in layer.modules() if isinstance(each, Linear)} == {1}
    ]
