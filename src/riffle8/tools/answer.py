"""Answering one prompt, and measuring what it took."""

import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from riffle8.checkpoints.files import CheckpointError, first_line
from riffle8.checkpoints.skeleton import model_class
from riffle8.formats import dtype_name
from riffle8.runtime import generate
from riffle8.runtime.prompt import check_prompt_length, context_length
from riffle8.tensor import PackedTensor, storage_of


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float | None  # None if there were too few tokens to tell
    weight_bytes: int
    dtype: str


def load_tokenizer(name_or_path: str, config: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            name_or_path, config=config, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # what is raised depends on the tokenizer's class
        cause = first_line(error)
        raise CheckpointError(f"{name_or_path} has no tokenizer that loads: {cause}") from error


def encode_prompt(tokenizer: Any, config: Any, prompt: str, trust_remote_code: bool) -> Any:
    """The prompt as model inputs, in the chat template if there is one."""
    kind = model_class(config, trust_remote_code)
    if not kind.can_generate():
        raise ValueError(f"a {kind.__name__} does not generate text")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise ValueError(
            "the prompt has no tokens; is it empty, or are the tokenizer's files missing?"
        )
    check_prompt_length(config, inputs["input_ids"].shape[1])
    return inputs


def answer(model: Any, tokenizer: Any, inputs: Any, max_new_tokens: int, *, stream: bool) -> Answer:
    """Generate, writing the text to standard output as it comes if `stream` is set."""
    from transformers import TextStreamer

    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    prompt_tokens = inputs["input_ids"].shape[1]
    if (context := context_length(model.config)) is not None:
        max_new_tokens = min(max_new_tokens, context + 1 - prompt_tokens)
    clock = _Clock(
        TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    )
    generate(model, **inputs, max_new_tokens=max_new_tokens, num_beams=1, streamer=clock)
    return Answer(
        tokenizer.decode(clock.tokens, skip_special_tokens=True),
        prompt_tokens,
        len(clock.tokens),
        clock.tokens_per_second(),
        weight_bytes(model),
        dtype_name(model.dtype),
    )


def weight_bytes(model: nn.Module) -> int:
    tensors: list[Tensor] = []
    for parameter in model.parameters():
        parts = storage_of(parameter) if isinstance(parameter, PackedTensor) else (parameter,)
        tensors += (part for part in parts if isinstance(part, Tensor))
    return sum(tensor.nbytes for tensor in tensors)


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
