"""What a text model is given in `riffle8 eval`, and which of its outputs are compared."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riffle8.checkpoints.files import first_line
from riffle8.models.cache_setting import has_8_bit_cache
from riffle8.tools.measures import Distributions, Embeddings, Measure, Scores
from riffle8.tools.text import Inputs, Tokenizing

_MASKED_ONE_IN = 7  # about the 15% of BERT's training
_ANSWER_TOKENS = 32
_ADVICE = "in Python, r8.quantize_model(model, calibration=...) and r8.compare take any inputs"


class Example(NamedTuple):
    inputs: Inputs
    labels: Tensor | None = None  # the tokens that are to be predicted
    positions: Tensor | None = None  # where they stand, if they are masked


class Task(ABC):
    name: str
    measure: Measure = Distributions()

    def cut(self, tokenizing: Tokenizing, text: str, max_tokens: int) -> list[Example]:
        return [Example(inputs) for inputs in tokenizing.lines(text, max_tokens)]

    def complete(self, example: Example, reference: Any) -> Example:
        """With whatever only the reference can supply."""
        return example

    def count_tokens(self, example: Example) -> int:
        """Those that the figures rest on."""
        return (example.inputs["input_ids"] if example.labels is None else example.labels).numel()

    @abstractmethod
    def outputs(self, model: Any, example: Example) -> Tensor:
        """`[rows, width]`."""


class NextToken(Task):
    name = "next token"

    def cut(self, tokenizing: Tokenizing, text: str, max_tokens: int) -> list[Example]:
        return list(map(self.example, tokenizing.windows(text, max_tokens)))

    @staticmethod
    def example(window: Tensor) -> Example:
        return Example({"input_ids": window}, window[0, 1:])

    def outputs(self, model: Any, example: Example) -> Tensor:
        # A prompt attends to its keys and values as they are stored, so their rounding shows.
        return _call(model, example.inputs, use_cache=has_8_bit_cache(model)).logits[0, :-1]


class MaskedToken(Task):
    name = "masked token"

    def cut(self, tokenizing: Tokenizing, text: str, max_tokens: int) -> list[Example]:
        tokenizer, examples = tokenizing.tokenizer, []
        if tokenizer.mask_token_id is None:
            raise ValueError("the model fills in masked tokens, but its tokenizer has no mask")
        marks = torch.tensor([*tokenizing.start, *tokenizing.end], dtype=torch.int64)
        for window in tokenizing.windows(text, max_tokens):
            positions = (~torch.isin(window[0], marks)).nonzero()[::_MASKED_ONE_IN, 0]
            masked = window.index_fill(1, positions, tokenizer.mask_token_id)
            examples.append(Example({"input_ids": masked}, window[0, positions], positions))
        return examples

    def outputs(self, model: Any, example: Example) -> Tensor:
        return _call(model, example.inputs).logits[0, example.positions]


class TextToText(Task):
    """Both decoders are led along the reference's own answer."""

    name = "text to text"

    def complete(self, example: Example, reference: Any) -> Example:
        answer = reference.generate(
            example.inputs["input_ids"].to(reference.device),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            min_length=0,
            max_new_tokens=_ANSWER_TOKENS,
            return_dict_in_generate=False,
        )
        return Example(example.inputs | {"decoder_input_ids": answer[:, :-1].cpu()})

    def count_tokens(self, example: Example) -> int:
        return example.inputs["decoder_input_ids"].numel()

    def outputs(self, model: Any, example: Example) -> Tensor:
        return _call(model, example.inputs, use_cache=False).logits[0]


class Classification(Task):
    """Of a text, or of each of its tokens."""

    name = "classification"

    def outputs(self, model: Any, example: Example) -> Tensor:
        return _call(model, example.inputs).logits.flatten(0, -2)


class MultiLabel(Classification):
    name = "multi-label classification"

    def outputs(self, model: Any, example: Example) -> Tensor:
        logits = super().outputs(model, example).flatten()
        return torch.stack((logits, torch.zeros_like(logits)), 1)  # each label's yes and no


class Scoring(Classification):
    name, measure = "scoring", Scores()


class AnswerSpan(Task):
    name = "answer span"

    def outputs(self, model: Any, example: Example) -> Tensor:
        result = _call(model, example.inputs)
        return torch.cat((result.start_logits, result.end_logits))


class Embedding(Task):
    name, measure = "embedding", Embeddings()

    def outputs(self, model: Any, example: Example) -> Tensor:
        body = model.base_model
        return _call(body, with_decoder_inputs(body, example.inputs))[0].flatten(0, -2)


def task_of(kind: Any, config: Any) -> Task:
    """For a transformers class. One with any other head is judged by the states beneath that."""
    check_takes_text(kind)
    if kind.can_generate():
        return TextToText() if config.is_encoder_decoder else NextToken()
    if kind.__name__.endswith("ForMaskedLM"):
        return MaskedToken()
    if kind.__name__.endswith("ForQuestionAnswering"):
        return AnswerSpan()
    if not kind.__name__.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return Embedding()
    if config.problem_type == "multi_label_classification":
        return MultiLabel()
    is_scoring = config.problem_type == "regression" or config.num_labels == 1
    return Scoring() if is_scoring else Classification()


def check_takes_text(kind: Any) -> None:
    if kind.main_input_name != "input_ids":
        raise ValueError(f"a {kind.__name__} takes {kind.main_input_name}, not a text; {_ADVICE}")


@contextlib.contextmanager
def running_on_text(model: Any) -> Iterator[None]:
    """Around calls of an unquantized model, since only a call shows that it needs an image too."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each model misses an input in its own way
        raise ValueError(
            f"a {type(model).__name__} does not run on this text alone ({first_line(error)}); "
            f"{_ADVICE}"
        ) from error


def with_decoder_inputs(model: Any, inputs: Inputs) -> Inputs:
    """A decoder that needs a text of its own is given the encoder's."""
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return {"decoder_input_ids": inputs["input_ids"]} | inputs
    return inputs


def _call(model: Any, inputs: Inputs, **options: Any) -> Any:
    return model(**{name: each.to(model.device) for name, each in inputs.items()}, **options)
