"""Watching calls of a model: what its layers are given, and who reads its parameters."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from riffle8.compat.torch_internals import tree_leaves

Run = Callable[[], object]  # calls the model on one sample
# For a layer, of its inputs; for a module that holds layers, of its outputs. One for each tensor.
Sketches = dict[nn.Module, list[Tensor]]

_SKETCH_SIZE = 4
_MASKED = 1e30  # a value beyond this stands for "never", and would drown the others


class Witness(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        holders = {each for each in model.modules() if next(each.parameters(), None) is not None}
        self.blocks = {model} | {
            each for each in holders if not holders.isdisjoint(each.children())
        }
        self.layers = holders - self.blocks
        # By a parameter's id, the innermost modules that ran while it was read.
        self.readers: dict[int, set[nn.Module]] = {id(each): set() for each in model.parameters()}
        self._running: list[nn.Module] = []
        self._probes: dict[tuple[int, torch.device], Tensor] = {}

    def watch(self, run: Run) -> Sketches:
        sketches: Sketches = defaultdict(list)

        def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
            self._running.append(module)
            if module not in self.blocks:  # ids are left out: rounding alone may flip a choice
                inputs = [x for x in _tensors((args, kwargs)) if x.is_floating_point()]
                sketches[module] += map(self._sketch, inputs[:1])

        def leave(module: nn.Module, args: tuple, output: object) -> None:
            self._running.pop()
            if module in self.blocks:
                sketches[module] += map(self._sketch, _tensors(output))

        self._running.clear()
        with contextlib.ExitStack() as hooks, self:
            for module in self.blocks | self.layers:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            run()
        return dict(sketches)

    def is_read_only_by(self, module: nn.Module) -> bool:
        """Whether nothing but the module's own call has read its parameters."""
        return all(self.readers[id(each)] <= {module} for each in module.parameters())

    def has_idle_part(self, module: nn.Module) -> bool:
        """Whether it holds a parameter that no call so far has read."""
        return any(each.numel() and not self.readers[id(each)] for each in module.parameters())

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # Asking for a dtype or a shape reads no values.
        if self._running and not isinstance(result, (torch.dtype, torch.device, torch.Size, int)):
            for each in tree_leaves((args, kwargs)):
                if id(each) in self.readers:
                    self.readers[id(each)].add(self._running[-1])
        return result

    def _sketch(self, x: Tensor) -> Tensor:
        """A few random sums, which lie as far apart as the tensors do, and take no memory."""
        rows = torch.atleast_2d(x).flatten(0, -2).float()
        rows = rows.where(rows.abs() < _MASKED, 0.0)
        left, right = (self._probe(size, x.device) for size in rows.shape)
        return left.T @ (rows @ right)

    def _probe(self, size: int, device: torch.device) -> Tensor:
        if (size, device) not in self._probes:
            generator = torch.Generator().manual_seed(size)
            numbers = torch.randn(size, _SKETCH_SIZE, generator=generator, device="cpu")
            self._probes[size, device] = numbers.to(device, torch.float32)
        return self._probes[size, device]


def distance(actual: Sketches, expected: Sketches, modules: Collection[nn.Module]) -> float:
    """The largest relative difference between two calls, at any of `modules`."""
    distances = [torch.zeros(())]
    for module in modules:
        ours, theirs = actual.get(module, []), expected.get(module, [])
        if len(ours) != len(theirs):
            return float("inf")
        for a, b in zip(ours, theirs, strict=True):
            distances.append(((a - b).norm() / b.norm().clamp_min(1e-30)).cpu())
    return float(torch.stack(distances).nan_to_num(float("inf")).max())


def _tensors(value: object) -> Iterator[Tensor]:
    """A cache object is passed over: it rightly holds scaled values."""
    if isinstance(value, Tensor):
        if value.numel() and value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from _tensors(part)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])
