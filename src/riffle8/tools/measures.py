"""How far a model's outputs are from its reference's, for each kind of output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS = 64  # of logits in float64 at a time

Figures = dict[str, float]


class Outputs(NamedTuple):
    """For one example."""

    ours: Tensor  # [rows, width]
    theirs: Tensor
    labels: Tensor | None  # [rows], where the text itself holds the right answers


class Measure(ABC):
    loss: str  # the figure that `probe` shares out among the layers

    @abstractmethod
    def compare(self, outputs: Iterable[Outputs]) -> Figures: ...

    @abstractmethod
    def probe(self, ours: Tensor, signs: Tensor) -> Tensor:
        """One number for each row of a loss, which a small error changes by `sqrt(2 * loss)`.

        That holds in the mean square, over random `signs` in the shape of `ours`.
        """


class Distributions(Measure):
    """Each row holds logits."""

    loss = "kl_divergence"  # of the model's prediction from the reference's, in nats

    def compare(self, outputs: Iterable[Outputs]) -> Figures:
        sums, rows, has_labels = torch.zeros(4, dtype=torch.float64), 0, False
        for ours, theirs, labels in outputs:
            for start in range(0, len(ours), _ROWS):
                part = slice(start, start + _ROWS)
                sums += _sums(ours[part], theirs[part], None if labels is None else labels[part])
            rows, has_labels = rows + len(ours), labels is not None
        divergence, agreement, ours, theirs = (sums / rows).unbind()
        perplexities = {"perplexity": ours.exp(), "reference_perplexity": theirs.exp()}
        figures = {"kl_divergence": divergence, "top1_agreement": agreement}
        return _floats(perplexities | figures if has_labels else figures)

    def probe(self, ours: Tensor, signs: Tensor) -> Tensor:
        logs = ours.log_softmax(-1)
        return (logs.where(logs.isfinite(), 0.0) * (logs.detach() / 2).exp() * signs).sum(-1)


class Embeddings(Measure):
    """Each row is a token's last hidden state, and a text's embedding is their mean."""

    loss = "cosine_distance"

    def compare(self, outputs: Iterable[Outputs]) -> Figures:
        means, of_tokens = [], []
        for ours, theirs, _ in outputs:
            pair = torch.stack((ours, theirs)).cpu().double()
            means.append(F.normalize(pair.mean(1), dim=-1))
            of_tokens.append(F.cosine_similarity(pair[0], pair[1], dim=-1))
        ours, theirs = torch.stack(means, 1)
        of_texts = (ours * theirs).sum(-1)
        figures = {
            "cosine_similarity": of_texts.mean(),
            "lowest_cosine_similarity": of_texts.min(),
            "token_cosine_similarity": torch.cat(of_tokens).mean(),
        }
        if len(ours) > 2:
            figures["neighbour_agreement"] = (_nearest(ours) == _nearest(theirs)).double().mean()
        return _floats(figures)

    def probe(self, ours: Tensor, signs: Tensor) -> Tensor:
        return (F.normalize(ours.mean(0, keepdim=True), dim=-1) * signs[:1]).sum(-1)


class Scores(Measure):
    """Each row holds plain numbers, as a reranker's or a regression's."""

    loss = "squared_error"

    def compare(self, outputs: Iterable[Outputs]) -> Figures:
        pairs = [torch.stack(each[:2]).cpu().double() for each in outputs]
        ours, theirs = torch.cat(pairs, 1)
        figures = {"rms_error": (ours - theirs).square().mean().sqrt()}
        if len(ours) > 1:
            figures["reference_deviation"] = theirs.var(0, correction=0).mean().sqrt()
            same = sum(
                ((ours[:row] - ours[row]).sign() == (theirs[:row] - theirs[row]).sign()).sum()
                for row in range(1, len(ours))
            )
            figures["order_agreement"] = same / torch.tensor(
                math.comb(len(ours), 2) * ours.shape[1]
            )
        return _floats(figures)

    def probe(self, ours: Tensor, signs: Tensor) -> Tensor:
        return (ours * signs).sum(-1) * math.sqrt(2 / ours.shape[1])


def _sums(ours: Tensor, theirs: Tensor, labels: Tensor | None) -> Tensor:
    """Of the divergence, the agreement, and each side's loss on the labels."""
    ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    terms = [
        (theirs.exp() * (theirs - ours)).where(theirs.isfinite(), 0.0).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
    ]
    for logs in (ours, theirs):
        terms.append(logs[:0] if labels is None else -logs.gather(1, labels[:, None]))
    return torch.stack([each.double().sum() for each in terms]).cpu()


def _nearest(embeddings: Tensor) -> Tensor:
    """For each, the index of the closest other one."""
    nearest = []
    for start in range(0, len(embeddings), _ROWS):
        cosines = embeddings[start : start + _ROWS] @ embeddings.T
        cosines.diagonal(start).fill_(-math.inf)
        nearest.append(cosines.argmax(-1))
    return torch.cat(nearest)


def _floats(figures: dict[str, Tensor]) -> Figures:
    return {name: each.item() for name, each in figures.items()}
