"""The processes that share one model, and what they exchange."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from riffle8.ops.definition import define_operator
from riffle8.tracing import NotCapturableError, is_rehearsal


class RankLostError(ConnectionError, RuntimeError):
    """Another rank has ended, or has not answered within the process group's timeout."""


class Ranks:
    def __init__(self, group: Any, device_type: str | None) -> None:
        self.group, self.device_type = group, device_type
        self.rank: int = group.rank()  # this process's, within the group
        self.count: int = group.size()
        self.key = id(self)
        _by_key[self.key] = self

    @staticmethod
    def of(mesh: Any) -> "Ranks":
        if not dist.is_available():
            raise ValueError("this build of torch has no torch.distributed")
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(mesh, dist.ProcessGroup):
            return Ranks(mesh, None)
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(
                f"mesh must be a DeviceMesh or a process group, got {type(mesh).__name__}; "
                'make one with torch.distributed.init_device_mesh("cuda", (ranks,))'
            )
        if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
            raise ValueError(f'mesh has {mesh.ndim} dimensions, so one must be named "tp"')
        return Ranks(mesh.get_group("tp" if mesh.ndim > 1 else 0), mesh.device_type)

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self

    def share(self, size: int, rank: int | None = None) -> range:
        """A rank's part of `range(size)`; by default this one's."""
        rank = self.rank if rank is None else rank
        return range(rank * size // self.count, (rank + 1) * size // self.count)

    def even_share(self, size: int, what: str) -> range:
        if size % self.count:
            raise ValueError(f"{what} cannot be split evenly among {self.count} ranks")
        return self.share(size)

    def sum(self, partial: Tensor) -> Tensor:
        """The sum over all ranks. `partial` may be overwritten."""
        return _without_gradient(self._sum, partial)

    def maximum(self, own: Tensor) -> Tensor:
        own = own.contiguous()
        with self.exchanging(own):
            dist.all_reduce(own, dist.ReduceOp.MAX, self.group)
        return own

    def join(self, part: Tensor, size: int) -> Tensor:
        """The ranks' shares of a last axis of `size`, end to end."""
        widths = [len(self.share(size, rank)) for rank in range(self.count)]

        def gather(own: Tensor) -> Tensor:
            if own.shape[-1] < max(widths):
                own = F.pad(own, (0, 1))
            parts = _gather_from_ranks(own.contiguous(), self.key)
            return torch.cat([each[..., :n] for each, n in zip(parts, widths, strict=True)], -1)

        return _without_gradient(gather, part)

    def collect(self, own: object) -> list[Any]:
        """Each rank's Python object."""
        objects = [None] * self.count
        with self.exchanging(None):
            dist.all_gather_object(objects, own, self.group)
        return objects

    def _sum(self, own: Tensor) -> Tensor:
        own = own.contiguous()
        _sum_over_ranks(own, self.key)
        return own

    @contextlib.contextmanager
    def exchanging(self, tensor: Tensor | None) -> Iterator[None]:
        is_captured = (
            tensor is not None and tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        if is_captured and "nccl" not in dist.get_backend_config(self.group):
            raise NotCapturableError("its ranks exchange tensors through the host")
        try:
            yield
        except RuntimeError as error:
            # gloo's failures have no class of their own.
            if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
                raise
            raise RankLostError(
                f"rank {self.rank} of {self.count} has lost another rank, which has ended or does "
                f"not answer: {str(error).splitlines()[0]}"
            ) from error


# torch's own operators only begin an exchange, and whatever replays them would not wait for it.
# These find their group by a key, as an operator takes no Python object.
_by_key: weakref.WeakValueDictionary[int, Ranks] = weakref.WeakValueDictionary()


def _sum(own: Tensor, key: int) -> None:
    ranks = _by_key[key]
    if not is_rehearsal.get():
        with ranks.exchanging(own):
            dist.all_reduce(own, group=ranks.group)


def _allocate_parts(own: Tensor, key: int) -> Tensor:
    return own.new_empty((_by_key[key].count, *own.shape))


def _gather(own: Tensor, key: int) -> Tensor:
    ranks, parts = _by_key[key], _allocate_parts(own, key)
    if is_rehearsal.get():
        return parts.copy_(own)
    with ranks.exchanging(own):
        dist.all_gather(list(parts), own, ranks.group)
    return parts


_sum_over_ranks = define_operator("sum_over_ranks", _sum, mutates=("own",))
_gather_from_ranks = define_operator("gather_from_ranks", _gather, _allocate_parts)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return exchange(x.clone())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("a parallelized model is for inference: it gives no gradients")


def _without_gradient(exchange: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Autograd would take an exchange for nothing at all, and give each rank a wrong gradient."""
    return _ForwardOnly.apply(exchange, x) if x.requires_grad else exchange(x)
