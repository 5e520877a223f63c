"""One decoding step of one model, captured for one form of inputs and of cache."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riffle8.compat.transformers_internals import CHANGED_BY_GENERATE
from riffle8.runtime import capture, cpu_graph
from riffle8.runtime.fixed_cache import FixedCache
from riffle8.tracing import NotCapturableError

_MASK = "attention_mask"
_MOST_SAVED_BYTES = 128 << 20  # of recurrent state; saving more costs what running ahead gains


class _Guess(NamedTuple):
    logits: Tensor
    pages: list[object]  # kept while the device writes to them, whatever becomes of the cache


class StepGraph:
    """Holds no reference to the model or to a caller's cache, so it keeps neither alive."""

    def __init__(
        self, forward: Callable, inputs: dict[str, Any], cache_name: str, length: int
    ) -> None:
        token, has_mask = inputs["input_ids"], inputs.get(_MASK) is not None
        self._cache_name, self._device = cache_name, token.device
        self._guess: _Guess | None = None
        # Made outside inference mode, the buffers can be written both in it and out of it.
        with torch.inference_mode(False), torch.no_grad():
            self.fixed = fixed = FixedCache(inputs[cache_name], length, token, has_mask)
            self._saved_state = fixed.state_memory.new_empty(0)
            self._buffers = {
                name: value.new_empty(value.shape)
                for name, value in inputs.items()
                if isinstance(value, Tensor) and name != _MASK
            }
            fixed.point_at(inputs[cache_name], length)
            self._load(inputs)

            def step() -> Tensor:
                fixed.step.model_mask = fixed.model_mask()
                replaced = {cache_name: fixed.cache, _MASK: fixed.step.model_mask}
                return self._logits_of(forward(**(inputs | self._buffers | replaced)))

            graphs = capture if capture.is_captured(token) else cpu_graph
            self._replay = graphs.capture(step, token.device)

    def _logits_of(self, output: Any) -> Tensor:
        if not dataclasses.is_dataclass(output):
            raise NotCapturableError(f"its step returns a {type(output).__name__}")
        names = [each.name for each in dataclasses.fields(output) if each.name in output]  # type: ignore[operator]
        # Some releases of transformers also show an attribute that the prompt has set.
        self._echoed = CHANGED_BY_GENERATE.intersection(names)
        names = [each for each in names if each not in self._echoed]
        if len(names) != 2 or names[0] != "logits" or output[names[1]] is not self.fixed.cache:  # type: ignore[index]
            raise NotCapturableError(f"its step returns {', '.join(names)}")
        if not self.fixed.has_states_of(self.fixed.cache):
            raise NotCapturableError("its step moves its recurrent state")
        self._output_type: Any = type(output)
        self._output_cache_name = names[1]
        return output.logits  # type: ignore[union-attr]

    def __call__(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The fixed cache must hold the one among the inputs."""
        cache, logits = inputs[self._cache_name], self._take_guess(inputs)
        if logits is None:
            self._load(inputs)
            logits = self._replay()
            capture.await_replays(self._device)
        self.fixed.advance(cache)
        echoes = {name: getattr(model.base_model, name) for name in self._echoed}
        return self._output_type(
            logits=logits.clone(), **{self._output_cache_name: cache}, **echoes
        )

    def run_ahead(self, cache: Any, token: Tensor, vocabulary: int) -> None:
        """Start the step after the last one, on the guess that it takes `token` and nothing new."""
        fixed, buffers, state = self.fixed, self._buffers, self.fixed.state_memory
        # A beam search shows more candidates than there are sequences.
        if self._guess or token.shape != buffers["input_ids"].shape or not fixed.holds(cache):
            return
        if len(state) > _MOST_SAVED_BYTES:
            return
        if len(state):
            self._saved_state = state.clone()
        # An id that marks an image, say, must not index past the embeddings.
        torch.clamp(
            token.to(buffers["input_ids"].dtype), 0, vocabulary - 1, out=buffers["input_ids"]
        )
        fixed.step.position.fill_(fixed.length)
        if "position_ids" in buffers:
            buffers["position_ids"].add_(1)
        if fixed.step.mask is not None:
            fixed.step.mask[:, fixed.length].fill_(True)
        self._guess = _Guess(self._replay(), [vars(each).get("slabs") for each in cache.layers])

    def drop_guess(self) -> None:
        """Of keys and values, a step that was not wanted has written only past the end."""
        if self._guess is not None:
            capture.await_replays(self._device)
            self.fixed.state_memory.copy_(self._saved_state)
            self._guess = None

    def _take_guess(self, inputs: dict[str, Any]) -> Tensor | None:
        """The logits of the step that ran ahead, if it had exactly these inputs."""
        if self._guess is None:
            return None
        # Before the step is awaited, or comparing would wait for it too.
        matches = [torch.eq(*pair).flatten() for pair in self._beside_buffers(inputs)]
        if not torch.cat(matches).all():  # one wait for them all
            self.drop_guess()
            return None
        capture.await_replays(self._device)
        logits, self._guess = self._guess.logits, None
        return logits

    def _beside_buffers(self, inputs: dict[str, Any]) -> Iterator[tuple[Tensor, Tensor]]:
        yield from ((buffer, inputs[name]) for name, buffer in self._buffers.items())
        if (mask := self.fixed.step.mask) is not None:
            yield mask[:, : self.fixed.length + 1], inputs[_MASK]

    def _load(self, inputs: dict[str, Any]) -> None:
        self.fixed.set_step(inputs.get(_MASK))
        for name, buffer in self._buffers.items():
            buffer.copy_(inputs[name])
