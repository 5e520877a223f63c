"""Keeping the ranks of a model on the same text while it generates."""

import contextlib
import weakref
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.ops.ranks import Ranks


class GenerateInStep:
    """Stands in for `model.generate`.

    All ranks hold the same logits, so with the first rank's random numbers they all pick the same
    token, and no step needs an exchange for that.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = weakref.ref(model), ranks  # a cycle would keep the weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        settings = kwargs.get("generation_config") or model.generation_config
        if kwargs.get("max_time", settings.max_time) is not None:
            raise ValueError("max_time would stop each rank at another token; use max_new_tokens")
        generator = _generator_of(model.device)
        requests, states = zip(
            *self._ranks.collect(
                (_request(args, settings.to_dict() | kwargs), generator.get_state())
            ),
            strict=True,
        )
        for rank, request in enumerate(requests):
            if differing := {name for name, _ in request ^ requests[0]}:
                raise ValueError(
                    f"all ranks must generate with the same arguments, but ranks 0 and {rank} "
                    f"differ in {', '.join(sorted(differing))}"
                )
        from riffle8.runtime.generation import generate_from_graphs  # imports transformers

        with _borrowed(generator, states[0]) if self._ranks.rank else contextlib.nullcontext():
            return generate_from_graphs(model, args, kwargs)

    def __reduce__(self) -> tuple:
        return GenerateInStep, (self._model(), self._ranks)  # a copy of the model gets its own


def _generator_of(device: torch.device) -> torch.Generator:
    return (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )


def _request(args: tuple, options: dict[str, Any]) -> set[tuple[str, object]]:
    """The arguments that can be compared. A streamer, for one, is each rank's own affair."""
    named = (*zip(["inputs"], args, strict=False), *options.items())
    return {(name, mark) for name, value in named if (mark := _mark(value)) is not None}


def _mark(value: object) -> Hashable:
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return tuple(value.shape), zlib.crc32(data.tobytes())
    if isinstance(value, (list, tuple, dict)):
        marks = tuple(map(_mark, value.items() if isinstance(value, dict) else value))
        return marks if any(each is not None for each in marks) else None
    return value if isinstance(value, (bool, int, float, str)) else None


@contextlib.contextmanager
def _borrowed(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    own = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(own)
