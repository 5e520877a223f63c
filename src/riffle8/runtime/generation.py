"""A model's `generate`: transformers' own loop, with one check and with each step started early.

That loop waits for the device after every token, and only then prepares the next step, which would
leave a GPU idle for a tenth of the time. Stopping criteria are shown the token before that wait.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteria, StoppingCriteriaList

from riffle8.runtime import capture
from riffle8.runtime.captured_forward import CapturedForward
from riffle8.runtime.prompt import context_length
from riffle8.runtime.stand_in import StandIn, remove_stand_ins


def capture_steps(model: nn.Module) -> None:
    CapturedForward.install(model)
    Generate.install(model)


def uncapture_steps(model: nn.Module) -> None:
    if isinstance(forward := vars(model).get("forward"), CapturedForward):
        forward.forget()
        remove_stand_ins(model, CapturedForward, Generate)


@contextlib.contextmanager
def steps_captured(model: nn.Module) -> Iterator[None]:
    """For a while, if they are not for good."""
    if "forward" in vars(model) or not isinstance(model, GenerationMixin):
        yield
        return
    capture_steps(model)
    try:
        yield
    finally:
        uncapture_steps(model)


class Generate(StandIn):
    __slots__ = ()
    method = "generate"

    def __call__(self, *args: Any, **options: Any) -> Any:
        model = self.model
        if self._model() is None:
            capture_steps(model)
        return generate_from_graphs(model, args, options)


def generate_from_graphs(model: Any, args: tuple, options: dict[str, Any]) -> Any:
    forward, generate = vars(model).get("forward"), type(model).generate
    if not isinstance(forward, CapturedForward):
        return generate(model, *args, **options)
    with forward.generating() as has_graphs:
        if has_graphs and len(args) <= 1 and _can_run_ahead(model, options):
            criteria = (*(options.get("stopping_criteria") or ()), _Lookahead(forward, options))
            options = options | {"stopping_criteria": StoppingCriteriaList(criteria)}
        try:
            return generate(model, *args, **options)
        except torch.OutOfMemoryError as error:
            cause = str(error)  # the error itself would keep the cache, through its traceback
        if has_graphs:
            forward.forget()
    raise torch.OutOfMemoryError(
        "memory ran out during generation. What the call took has been freed, and the model is "
        f"intact: try a smaller batch, a shorter prompt or fewer new tokens. {cause}"
    )


def _can_run_ahead(model: Any, options: dict[str, Any]) -> bool:
    return (
        type(model).generate is GenerationMixin.generate
        and capture.is_captured(next(model.parameters()))
        and isinstance(model.get_input_embeddings(), nn.Embedding)
        and options.get("custom_generate") is None
        and options.get("position_ids") is None  # these may be further on than the cache is long
        # Collectives in a graph and outside it would be in flight together.
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())
    )


class _Lookahead(StoppingCriteria):
    """Never stops anything."""

    def __init__(self, forward: CapturedForward, options: dict[str, Any]) -> None:
        model, self._forward, self._tokens_seen = forward.model, forward, 0
        settings = options.get("generation_config") or model.generation_config
        self._new_tokens = options.get("max_new_tokens") or settings.max_new_tokens
        # A step that turns out not to be wanted must not index past a table either.
        vocabulary = model.get_input_embeddings().num_embeddings
        self._limits = vocabulary, context_length(model.config) or 2**31

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._tokens_seen += 1
        if self._tokens_seen != self._new_tokens:
            self._forward.run_ahead(input_ids[:, -1:], *self._limits)
        return False
