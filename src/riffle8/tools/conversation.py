"""A conversation that reads each of its tokens only once."""

from collections.abc import Callable
from typing import Any

from riffle8.tools.answer import Answer, answer, encode_chat
from riffle8.tools.sampling import Sampling


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None = None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._start = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self.messages = list(self._start)
        self._cache: Any = None
        self._cached: list[int] = []  # the tokens whose keys and values it holds

    def say(
        self,
        text: str,
        max_new_tokens: int,
        sampling: Sampling,
        write: Callable[[str], None] | None = None,
    ) -> Answer:
        """If this raises, the history stays as it was."""
        from transformers import Cache

        messages = [*self.messages, {"role": "user", "content": text}]
        inputs = encode_chat(self._tokenizer, self._model.config, messages)
        cache = self._take_cache(inputs["input_ids"][0].tolist())
        result, output = answer(
            self._model, self._tokenizer, inputs, max_new_tokens, sampling, write, cache
        )
        self.messages = [*messages, {"role": "assistant", "content": result.text}]
        if not self._model.config.is_encoder_decoder:  # whose encoder reads everything anew
            self._cache = next((each for each in output.values() if isinstance(each, Cache)), None)
            self._cached = output.sequences[0, :-1].tolist()
        return result

    def _take_cache(self, prompt: list[int]) -> Any:
        """As much of it as begins the prompt. A template may rewrite earlier answers."""
        cache, cached, self._cache = self._cache, self._cached, None
        if cache is None:
            return None
        pairs = enumerate(zip(cached, prompt[:-1], strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(cached), len(prompt) - 1))
        if shared == len(cached):
            return cache
        if shared == 0 or not _holds_every_token(cache):
            return None
        cache.crop(shared - len(cached))
        return cache


def _holds_every_token(cache: Any) -> bool:
    """A sliding window or a recurrent state cannot be taken back to an earlier token."""
    from transformers.cache_utils import LinearAttentionCacheLayerMixin

    return not any(
        isinstance(layer, LinearAttentionCacheLayerMixin) or layer.is_sliding
        for layer in cache.layers
    )
