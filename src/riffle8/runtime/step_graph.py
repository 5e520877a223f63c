"""One decoding step of one model, captured for one batch size and cache capacity."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from riffle8.runtime import capture, cpu_graph
from riffle8.runtime.static_cache import StaticMirror

_SMALLEST_CAPACITY = 256


def capacity_for(length: int) -> int:
    """Attention reads the whole cache, so it grows with the text: by doubling, later by less."""
    capacity = max(1 << (length - 1).bit_length(), _SMALLEST_CAPACITY)
    three_quarters = capacity * 3 // 4
    return three_quarters if three_quarters >= max(length, 4 * _SMALLEST_CAPACITY) else capacity


class StepGraph:
    """Holds no reference to the model, so it neither keeps that alive nor stops it from moving."""

    def __init__(
        self, forward: Callable, inputs: dict[str, Any], cache_name: str, capacity: int
    ) -> None:
        cache, token = inputs[cache_name], inputs["input_ids"]
        self.tokens_held = len(token) * capacity
        self._cache_name, self._capacity, self._device = cache_name, capacity, token.device
        self._next_length: int | None = None  # of the cache, while the buffers hold the last step
        self._guess: tuple[int, Tensor] | None = None  # a cache length, and the logits for it
        # Made outside inference mode, the buffers can be written both in it and out of it.
        with torch.inference_mode(False), torch.no_grad():
            self.mirror = StaticMirror(cache, capacity)
            self._buffers = {
                name: value.new_zeros(
                    (len(token), capacity) if name == "attention_mask" else value.shape
                )
                for name, value in inputs.items()
                if isinstance(value, Tensor)
            }
            self._load(inputs)

            def step() -> Tensor:
                output = forward(**{**inputs, **self._buffers, cache_name: self.mirror.cache})
                self._remember_form(output)
                return output.logits

            graphs = capture if capture.is_captured(token) else cpu_graph
            self._replay = graphs.capture(step, token.device)

    def __call__(self, inputs: dict[str, Any]) -> Any:
        cache = inputs[self._cache_name]
        length = cache.get_seq_length()
        logits = self._take_guess(inputs, length)
        if logits is None:
            self._load(inputs)
            logits = self._replay()
            capture.await_replays(self._device)
        logits = logits.clone()
        self.mirror.lend(cache, length + 1)  # while the device works
        self._next_length = length + 1
        return self._output_type(logits=logits, **{self._output_cache_name: cache})

    def run_ahead(self, token: Tensor, context: int) -> None:
        """Start the step after the last one, on the guess that it takes `token` and nothing new."""
        length, self._next_length = self._next_length, None
        buffers = self._buffers
        if length is None or length >= min(self._capacity, context):
            return
        if token.shape != buffers["input_ids"].shape:  # a beam search shows more candidates
            return
        buffers["input_ids"].copy_(token)
        self.mirror.position.fill_(length)
        if "position_ids" in buffers:
            buffers["position_ids"].add_(1)
        if "attention_mask" in buffers:
            buffers["attention_mask"][:, length].fill_(1)
        self._guess = length, self._replay()

    def drop_guess(self) -> None:
        """A step that was not wanted has written only past the cache's end."""
        if self._guess is not None:
            capture.await_replays(self._device)
        self._guess = self._next_length = None

    def _take_guess(self, inputs: dict[str, Any], length: int) -> Tensor | None:
        """The logits of the step that ran ahead, if it had exactly these inputs."""
        if self._guess is None:
            return None
        guessed_length, logits = self._guess
        is_right = (
            guessed_length == length
            and self.mirror.is_lent_to(inputs[self._cache_name])
            and all(torch.equal(buffer, given) for buffer, given in self._beside_buffers(inputs))
        )
        self.drop_guess()  # only now, or comparing would wait for the step
        return logits if is_right else None

    def _load(self, inputs: dict[str, Any]) -> None:
        self.mirror.read(inputs[self._cache_name])
        for buffer, given in self._beside_buffers(inputs):
            buffer.copy_(given)

    def _beside_buffers(self, inputs: dict[str, Any]) -> Iterator[tuple[Tensor, Tensor]]:
        for name, buffer in self._buffers.items():
            if name == "attention_mask":  # what lies past its end is in the future, so masked
                buffer = buffer[:, : inputs[name].shape[1]]
            yield buffer, inputs[name]

    def _remember_form(self, output: Any) -> None:
        names = [each.name for each in dataclasses.fields(output) if each.name in output]
        if len(names) != 2 or names[0] != "logits" or output[names[1]] is not self.mirror.cache:
            raise capture.NotCapturableError(f"its step returns {', '.join(names)}")
        self._output_type, self._output_cache_name = type(output), names[1]
