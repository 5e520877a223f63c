"""Measuring how far a quantized language model's predictions are from the original's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.files import Progress, find_folder
from riffle8.checkpoints.skeleton import model_class, read_config

_ROWS = 64  # of logits in float32 at a time


@dataclass(frozen=True)
class Accuracy:
    """Means over the predicted tokens, which are all but the first of each window."""

    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float  # of the model's prediction from the reference's, in nats
    top1_agreement: float


def check_predicts_next_token(name: str, trust_remote_code: bool) -> None:
    config = read_config(find_folder(name, weights=False), name, trust_remote_code)
    kind = model_class(config, trust_remote_code)
    if config.is_encoder_decoder or not kind.can_generate():
        raise ValueError(f"a {kind.__name__} does not predict a text's next token")


@torch.no_grad()
def evaluate(
    model: Any,
    expected: Iterable[Tensor],
    windows: Sequence[Tensor],
    progress: Progress | None = None,
) -> Accuracy:
    """expected: the reference's `next_token_logits` for each window."""
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for done, (window, theirs) in enumerate(zip(windows, expected, strict=True), 1):
        ours = next_token_logits(model, window)
        if ours.shape != theirs.shape:
            raise ValueError(
                f"the model has {ours.shape[1]} tokens, but its reference has {theirs.shape[1]}"
            )
        labels = window[0, 1:, None].to(ours.device)
        parts = (each.split(_ROWS) for each in (ours, theirs.to(ours.device), labels))
        for rows in zip(*parts, strict=True):
            sums += _sums(*rows).cpu()
        count += len(labels)
        if progress is not None:
            progress(done, len(windows))
    loss, reference_loss, divergence, agreement = (sums / count).tolist()
    if not math.isfinite(loss + reference_loss):
        which = "model" if math.isfinite(reference_loss) else "reference"
        raise ValueError(f"the {which} gives logits that are not finite on this text")
    return Accuracy(count, math.exp(loss), math.exp(reference_loss), divergence, agreement)


def next_token_logits(model: Any, window: Tensor) -> Tensor:
    """`[T - 1, vocabulary]`: the predictions that the window itself can check."""
    return model(input_ids=window.to(model.device), use_cache=False).logits[0, :-1]


def _sums(ours: Tensor, theirs: Tensor, labels: Tensor) -> Tensor:
    ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
    terms = (
        -ours.gather(1, labels),
        -theirs.gather(1, labels),
        (theirs.exp() * (theirs - ours)).where(theirs.isfinite(), 0.0).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
    )
    return torch.stack([each.double().sum() for each in terms])
