"""Measuring how far a quantized text model's outputs are from the original's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.files import Progress
from riffle8.tools.measures import Figures, Outputs
from riffle8.tools.tasks import Example, Task, running_on_text


@torch.no_grad()
def completed(
    task: Task, reference: Any, examples: Sequence[Example], progress: Progress | None = None
) -> list[Example]:
    whole = []
    for example in examples:
        with running_on_text(reference):
            whole.append(task.complete(example, reference))
        if progress is not None:
            progress(len(whole), len(examples))
    return whole


@torch.no_grad()
def expected_outputs(task: Task, reference: Any, examples: Iterable[Example]) -> Iterator[Tensor]:
    for example in examples:
        with running_on_text(reference):
            outputs = task.outputs(reference, example)
        yield outputs


@torch.no_grad()
def evaluate(
    task: Task,
    model: Any,
    expected: Iterable[Tensor],
    examples: Sequence[Example],
    progress: Progress | None = None,
) -> Figures:
    def outputs() -> Iterator[Outputs]:
        for done, (example, theirs) in enumerate(zip(examples, expected, strict=True), 1):
            ours = task.outputs(model, example)
            if ours.shape != theirs.shape:
                raise ValueError(
                    f"the reference is another model: its outputs have shape "
                    f"{tuple(theirs.shape)}, not {tuple(ours.shape)}"
                )
            for which, values in (("reference", theirs), ("model", ours)):
                if not values.amax(-1).isfinite().all():  # a logit may rightly be minus infinity
                    raise ValueError(f"the {which} gives outputs that are not finite on this text")
            labels = None if example.labels is None else example.labels.to(ours.device)
            yield Outputs(ours, theirs.to(ours.device), labels)
            if progress is not None:
                progress(done, len(examples))

    tokens = sum(map(task.count_tokens, examples))
    return {"tokens": tokens} | task.measure.compare(outputs())
