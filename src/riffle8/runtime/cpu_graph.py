"""Capturing a step on a CPU, where Python would otherwise take longer than the kernels.

The step runs once while its operators are noted, and the tensors that it makes are kept. A replay
refills those tensors: native kernels that follow one another are one call, views cost nothing, and
torch's operators are called again. Tensors that only native kernels see take turns in one memory.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from riffle8.backends.cpu.core import Call
from riffle8.backends.cpu.recording import Recording, addresses, noting_calls, reuse_memory
from riffle8.ops.float_linear import native_linear, runs_natively
from riffle8.runtime.capture import HostReadGuard
from riffle8.tracing import NotCapturableError, rehearsal

aten = torch.ops.aten
ResultT = TypeVar("ResultT", Tensor, tuple[Tensor, ...])

_RAW_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
# Which native calls these make depends on no tensor's values.
_RECORDABLE = {
    *("linear", "add_rmsnorm_quantize", "silu_mul_quantize", "attend", "gated_delta"),
    *("add_layernorm_quantize", "gelu_quantize", "prompt_attention"),
    *("route", "sort_choices", "scatter_quantize", "grouped_linear", "combine"),
}
# torch's function of the same name takes these operators' arguments and `out`, and is far quicker.
_TAKE_OUT = {
    *(each.Tensor for each in (aten.add, aten.sub, aten.mul, aten.div)),
    *(each.default for each in (aten.neg, aten.rsqrt, aten.sigmoid, aten.cos, aten.sin)),
    *(each.default for each in (aten.cat, aten.clamp, aten.mm, aten.addmm, aten.gather, aten.topk)),
    *(each.default for each in (aten.exp, aten.sqrt, aten.tanh, aten.bmm)),
    *(aten.pow.Tensor_Scalar, aten.mean.dim, aten.sum.dim_IntList),
}
# So does the method of the same name, for these that write in place.
_METHODS = {aten.copy_.default, aten.index_copy_.default, aten.add_.Tensor, aten.add_.Scalar}
_ALLOCATING = {aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default}
_ZEROS = {aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default}
_MOST_KEPT_BYTES = 256 << 20


def capture(step: Callable[[], ResultT], device: torch.device) -> Callable[[], ResultT]:
    """A function that does what `step` does. It returns the same tensors each time."""
    with rehearsal():
        step()  # whatever it makes only once is made outside the capture
        with _Operators() as operators, _Functions(operators):
            result = step()
    operators.pin(_tensors([result]))
    calls = [each for each in operators.noted if isinstance(each, Call)]
    moved, freed = reuse_memory(calls, operators.scratch)
    actions: list[Callable[[], object]] = []
    for is_native, run in itertools.groupby(operators.noted, lambda each: isinstance(each, Call)):
        steps = list(run)
        actions += [Recording([moved.pop(0) for _ in steps])] if is_native else steps
    kept = [each for each in operators.kept if each.data_ptr() not in freed]
    return functools.partial(_replay, actions, result, kept)


def _replay(actions: list[Callable[[], object]], result: ResultT, _kept: list) -> ResultT:
    for action in actions:
        action()
    return result


class _Operators(HostReadGuard):
    """Notes what must happen again, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.noted: list[Any] = []  # native calls, and functions of no arguments
        self.kept: list[torch.UntypedStorage] = []  # the memory that native calls point to
        self.scratch: dict[int, int] = {}  # the start and size of what torch's operators never see
        self._is_paused = False
        self._bytes = 0

    def is_captured(self, tensor: Tensor) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = list(_tensors([*args, *kwargs.values()]))
        if self._is_paused:
            self.pin(inputs)
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise NotCapturableError(f"its step calls {func}, which reshapes in place")
        if subclasses := set(types) - {Tensor, nn.Parameter}:
            raise NotCapturableError(f"its step calls {func} on a {subclasses.pop().__name__}")
        with noting_calls() as calls:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        outputs = list(_tensors([result]))

        if func is aten.lift_fresh.default:  # a constant, which a later operator may write to
            self.noted.append(functools.partial(result.copy_, result.clone()))
            return result
        shared = {each.untyped_storage().data_ptr() for each in inputs}
        is_new = [each.untyped_storage().data_ptr() not in shared for each in outputs]
        self._count(itertools.compress(outputs, is_new))
        name = func.overloadpacket.__name__
        if name in _RECORDABLE and _is_all_native(calls, inputs, outputs):
            self.noted += calls
            self.kept += (each.untyped_storage() for each in (*inputs, *outputs))
            made = itertools.compress(outputs, is_new)
            self.scratch |= {each.data_ptr(): each.nbytes for each in made if each.numel()}
            return result
        count = len(self.noted)
        if func in _TAKE_OUT and all(is_new):
            self.noted.append(functools.partial(getattr(torch, name), *args, **kwargs, out=result))
        elif func in _METHODS:
            self.noted.append(functools.partial(getattr(Tensor, name), *args, **kwargs))
        elif func in _ALLOCATING:
            pass  # whoever uses the result keeps it
        elif func in _ZEROS:
            self.noted.append(result.zero_)
        elif func is aten._to_copy.default:
            self.noted.append(functools.partial(result.copy_, args[0]))
        elif is_new == [True] and result is outputs[0]:
            self.noted.append(lambda: result.copy_(func(*args, **kwargs)))
        elif any(is_new) or func._schema.is_mutable or not outputs:
            targets = [each if new else None for each, new in zip(outputs, is_new, strict=True)]
            self.noted.append(functools.partial(_refill, targets, func, args, kwargs))
        if len(self.noted) > count:
            self.pin(inputs)
        return result

    def pin(self, tensors: Iterable[Tensor]) -> None:
        """They stay where they are."""
        for each in tensors:
            self.scratch.pop(each.untyped_storage().data_ptr(), None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[Any]]:
        """For a function whose caller notes how to repeat it."""
        self._is_paused = True
        try:
            yield self.noted
        finally:
            self._is_paused = False

    def _count(self, tensors: Iterator[Tensor]) -> None:
        self._bytes += sum(each.nbytes for each in tensors)
        if self._bytes > _MOST_KEPT_BYTES:
            raise NotCapturableError(f"its step makes over {_MOST_KEPT_BYTES >> 20} MB of tensors")


def _is_all_native(calls: list[Call], inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """The calls wrote every output, and used no temporary tensor that torch had filled."""
    written = {each.data_ptr() for each in outputs if each.numel()}
    return bool(calls) and written <= addresses(calls) <= written | {
        each.data_ptr() for each in inputs
    }


def _refill(targets: list[Tensor | None], func: Callable, args: tuple, kwargs: dict) -> None:
    for target, fresh in zip(targets, _tensors([func(*args, **kwargs)]), strict=True):
        if target is not None:
            target.copy_(fresh)


def _tensors(values: Any) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, (list, tuple)):
            yield from _tensors(each)


class _Functions(TorchFunctionMode):
    """Takes the functions that have a faster replay, and refuses what no operator shows."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators
        self._spans: dict[int, _Span] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and runs_natively(*args):
            return native_linear(*args)
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            return self._attention(*args, **kwargs)
        if func is F.layer_norm:  # its operator has two more results to refill, which nobody reads
            with self._operators.paused() as noted:
                out = func(*args, **kwargs)
            noted.append(lambda: out.copy_(func(*args, **kwargs)))
            return out
        if func in _RAW_READS:
            raise NotCapturableError(f"its step calls {func.__name__}")
        return func(*args, **kwargs)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        attend: Callable = functools.partial(F.scaled_dot_product_attention, q, **kwargs)
        if args or kwargs.get("is_causal") or attn_mask is None or attn_mask.shape[-1] == 1:
            return attend(k, v, attn_mask, *args)
        with self._operators.paused() as noted:
            out = attend(k, v, attn_mask)
            # Layers share a mask. Its version shows whether one of them has written to it.
            span = self._spans.get(id(attn_mask))
            if span is None or span.version != attn_mask._version:
                span = self._spans[id(attn_mask)] = _Span(attn_mask)
                noted.append(span.measure)
        noted.append(_Attention(attend, k, v, span, out))
        return out


class _Span:
    """The run of keys outside which a mask hides all. A static cache is mostly such keys."""

    def __init__(self, mask: Tensor) -> None:
        self.mask, self.version = mask, mask._version
        self.keys, self.seen_mask = (0, mask.shape[-1]), mask  # the first key, and how many

    def measure(self) -> None:
        mask = self.mask
        is_seen = mask if mask.dtype is torch.bool else mask != -torch.inf
        seen = is_seen.reshape(-1, mask.shape[-1]).any(0).nonzero()
        self.keys = 0, mask.shape[-1]
        if len(seen):
            # Exactly, as even masked keys change the order in which attention rounds.
            self.keys = int(seen[0]), int(seen[-1] - seen[0]) + 1
        self.seen_mask = mask.narrow(-1, *self.keys)


class _Attention:
    def __init__(self, attend: Callable, k: Tensor, v: Tensor, span: _Span, out: Tensor) -> None:
        self._attend, self._k, self._v, self._span, self._out = attend, k, v, span, out

    def __call__(self) -> None:
        first, count = self._span.keys
        k, v = self._k.narrow(-2, first, count), self._v.narrow(-2, first, count)
        self._out.copy_(self._attend(k, v, self._span.seen_mask))
