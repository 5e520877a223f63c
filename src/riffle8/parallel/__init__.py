"""Tensor parallelism: each rank keeps a slice of every large weight, as a plain local tensor.

`sharding` and `heads` decide the slices, `weights` takes them, and `sampling` keeps the ranks on
the same text. The layers that exchange results are in `models/sharded_layers.py`.
"""

from typing import Any, TypeVar

from torch import nn

from riffle8.convert.own_methods import install_own_methods
from riffle8.host_memory import release_freed_memory
from riffle8.models.fusion import fuse_model, is_fused
from riffle8.ops.ranks import Ranks
from riffle8.parallel.sharding import plan_sharding
from riffle8.parallel.weights import cut_parameter

ModelT = TypeVar("ModelT", bound=nn.Module)


def parallelize(model: ModelT, mesh: Any) -> ModelT:
    """Keep only this rank's share of the model, in place, and return it.

    Every rank makes this call on the same model, and later gives it the same inputs. The split
    follows the model's `tp_plan`. If it cannot be made, the model is left as it was.

    mesh: a `DeviceMesh` of one dimension or with one named "tp", or a process group. The share
        moves to a mesh's kind of device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    ranks = Ranks.of(mesh)
    sharding = plan_sharding(model, ranks)
    holders: dict[int, list[tuple[nn.Module, str]]] = {}
    for module, name in sharding.cuts:
        if module.get_parameter(name).is_meta:
            raise ValueError("the model holds no values yet; load or initialize it first")
        holders.setdefault(id(module.get_parameter(name)), []).append((module, name))

    for (module, name), *tied in holders.values():
        part = cut_parameter(module.get_parameter(name), sharding.cuts[module, name])
        for holder, held_as in ((module, name), *tied):
            holder.register_parameter(held_as, part)
    sharding.connect(model)
    if ranks.device_type not in (None, next(model.parameters()).device.type):
        model.to(ranks.device_type)
    if is_fused(model):
        fuse_model(model)  # anew, as the old plans hold the whole weights
    install_own_methods(model)
    release_freed_memory()
    return model
