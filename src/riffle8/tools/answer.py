"""Answering one prompt, and measuring what it took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from riffle8.checkpoints.adapters import TOKENIZER_CONFIG, find_model
from riffle8.checkpoints.files import CheckpointError, first_line
from riffle8.checkpoints.skeleton import model_class, read_config
from riffle8.checkpoints.source import Source
from riffle8.convert.float_weights import weight_bytes
from riffle8.formats import dtype_name
from riffle8.runtime import generate
from riffle8.runtime.prompt import check_prompt_length, context_length
from riffle8.tools.sampling import Sampling


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float | None  # None if there were too few tokens to tell
    weight_bytes: int
    dtype: str


def load_tokenizer(source: Source, config: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            source.name, config=config, trust_remote_code=trust_remote_code, **source.options
        )
    except Exception as error:  # what is raised depends on the tokenizer's class
        cause = first_line(error)
        raise CheckpointError(f"{source} has no tokenizer that loads: {cause}") from error


def read_text_model(source: Source, trust_remote_code: bool) -> tuple[Any, Any]:
    """The configuration and the tokenizer of a model that generates text. No weight is read."""
    base, folder, adapter = find_model(source, weights=False)
    config = read_config(folder, base, trust_remote_code)
    if not (kind := model_class(config, base, trust_remote_code)).can_generate():
        raise ValueError(f"a {kind.__name__} does not generate text")
    has_own = adapter is not None and (adapter / TOKENIZER_CONFIG).is_file()
    return config, load_tokenizer(source if has_own else base, config, trust_remote_code)


def check_chats(tokenizer: Any, source: Source) -> None:
    if not tokenizer.chat_template:
        raise ValueError(f"{source} has no chat template; riffle8 generate continues a text")


def encode_prompt(tokenizer: Any, config: Any, prompt: str) -> Any:
    """The prompt as model inputs, in the chat template if there is one."""
    if tokenizer.chat_template:
        return encode_chat(tokenizer, config, [{"role": "user", "content": prompt}])
    return _checked(tokenizer(prompt, return_tensors="pt", return_token_type_ids=False), config)


def encode_chat(tokenizer: Any, config: Any, messages: list[dict[str, str]]) -> Any:
    from jinja2 import TemplateError

    for message in messages:
        if any(0xD800 <= ord(each) <= 0xDFFF for each in message["content"]):
            raise ValueError("the text holds bytes that are not UTF-8")
    try:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses this: {error}") from error
    return _checked(inputs, config)


def _checked(inputs: Any, config: Any) -> Any:
    if inputs["input_ids"].numel() == 0:
        raise ValueError(
            "the prompt has no tokens; is it empty, or are the tokenizer's files missing?"
        )
    check_prompt_length(config, inputs["input_ids"].shape[1])
    return inputs


def answer(
    model: Any,
    tokenizer: Any,
    inputs: Any,
    max_new_tokens: int,
    sampling: Sampling,
    write: Callable[[str], None] | None = None,
    cache: Any = None,
) -> tuple[Answer, Any]:
    """The answer, and what `generate` returned.

    write: is given the text as it comes.
    cache: of the prompt's first tokens.
    """
    from riffle8.models.call import cache_name  # imports transformers

    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    prompt_tokens = inputs["input_ids"].shape[1]
    if (context := context_length(model.config)) is not None:
        max_new_tokens = min(max_new_tokens, context + 1 - prompt_tokens)
    clock = _Clock(write and _text_streamer(tokenizer, write))
    options = sampling.options() | ({} if cache is None else {cache_name(type(model)): cache})
    output = generate(
        model,
        **inputs,
        **options,
        max_new_tokens=max_new_tokens,
        num_beams=1,
        streamer=clock,
        return_dict_in_generate=True,
    )
    result = Answer(
        tokenizer.decode(clock.tokens, skip_special_tokens=True),
        prompt_tokens,
        len(clock.tokens),
        clock.tokens_per_second(),
        weight_bytes(model),
        dtype_name(model.dtype),
    )
    return result, output


def _text_streamer(tokenizer: Any, write: Callable[[str], None]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


class _Clock:
    """A transformers streamer that notes when each token arrives, and passes it on."""

    def __init__(self, streamer: Any) -> None:
        self.tokens: list[int] = []
        self._times: list[float] = []
        self._streamer = streamer

    def put(self, tokens: Tensor) -> None:
        if self._times:  # the first call brings the prompt
            self.tokens += tokens.flatten().tolist()
        self._times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def tokens_per_second(self) -> float | None:
        """From the second token on: the first reads the prompt, and the second captures a graph."""
        times = self._times[2:]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
