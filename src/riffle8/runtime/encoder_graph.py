"""One captured pass of an encoder, with the buffers that its inputs are copied to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from riffle8.runtime import capture, cpu_graph

MASK = "attention_mask"


class GpuMemory:
    """An encoder's graphs share their memory, so its calls take turns, whatever their streams."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self._released = torch.cuda.Event()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._released)
        try:
            yield
        finally:
            self._released.record(stream)


class EncoderGraph:
    # Made outside inference mode, the buffers can be written both in it and out of it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        forward: Callable[..., Any],
        inputs: dict[str, Any],
        shapes: dict[str, tuple[int, ...]],  # of the buffers, among which a mask means padding
        mask_dtype: torch.dtype | None,
        memory: GpuMemory | None,  # None on a CPU
    ) -> None:
        self._buffers = {n: inputs[n].new_zeros(s) for n, s in shapes.items() if n != MASK}
        self._mask, self._memory = None, memory
        if MASK in shapes:  # with four axes, transformers passes it on as it is
            self._mask = self._buffers["input_ids"].to(mask_dtype, copy=True)[:, None, None]
        arguments = {name: each for name, each in inputs.items() if name != MASK} | self._buffers
        if self._mask is not None:
            arguments[MASK] = self._mask
        self._uploads = contextlib.nullcontext() if memory is None else capture.KeptUploads()

        def step() -> tuple[Tensor, ...]:
            with self._uploads:
                self._output = forward(**arguments)
            return results_of(self._output)

        if memory is None:
            self._replay = cpu_graph.capture(step, torch.device("cpu"))
        else:
            self._replay = capture.capture(step, memory.device, memory.pool)

    def __call__(self, tensors: dict[str, Tensor]) -> Any:
        with contextlib.nullcontext() if self._memory is None else self._memory.taken():
            results = self._run(tensors) if self._mask is None else self._run_padded(tensors)
            copies = [None if each is None else _copy_of(each) for each in results]
        return like_output(self._output, copies)

    def _run(self, tensors: dict[str, Tensor]) -> tuple[Any, ...]:
        for name, buffer in self._buffers.items():
            buffer.copy_(tensors[name])
        return self._results()

    def _run_padded(self, tensors: dict[str, Tensor]) -> tuple[Any, ...]:
        assert self._mask is not None
        batch, tokens = tensors["input_ids"].shape
        for name, buffer in self._buffers.items():
            buffer.zero_()[:batch, :tokens] = tensors[name]
        _fill_mask(self._mask[:batch], tensors.get(MASK), tokens)
        states, *rest = self._results()
        return states[:batch, :tokens], *(each if each is None else each[:batch] for each in rest)

    def _results(self) -> tuple[Any, ...]:
        results = self._replay()
        if self._memory is not None:
            capture.await_replays(self._memory.device)
        return results


def results_of(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else tuple(output.values())


def like_output(output: Any, results: list[Any]) -> Any:
    if isinstance(output, tuple):
        return tuple(results)
    return type(output)(**dict(zip(output, results, strict=True)))


def _copy_of(result: Tensor) -> Tensor:
    return result.clone(memory_format=torch.contiguous_format)


def _fill_mask(own: Tensor, given: Tensor | None, tokens: int) -> None:
    if own.dtype is torch.bool:
        own.zero_()[:, 0, 0, :tokens] = True if given is None else given
        return
    text = own.fill_(-torch.inf)[:, 0, 0, :tokens].zero_()
    if given is not None:
        text.masked_fill_(given == 0, torch.finfo(own.dtype).min)
