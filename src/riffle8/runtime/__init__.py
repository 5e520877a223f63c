"""`generate`: transformers' own loop, with each decoding step replayed from a graph."""

from typing import Any

from torch import Tensor, nn

from riffle8.runtime.prompt import check_prompt


def generate(model: Any, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    """`model.generate(input_ids, **kwargs)`, with the same result, but faster.

    Each step replays a captured graph, which a GPU keeps for later calls. A model or a request
    that cannot be captured runs uncaptured; the "riffle8" logger says why, at level INFO.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    # An adapter library's wrapper hands generation to the model inside it.
    inner: Any = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
    if input_ids is not None:
        check_prompt(inner, input_ids, kwargs)
        kwargs["input_ids"] = input_ids

    from riffle8.runtime.replay import replayed_steps  # imports transformers

    with replayed_steps(inner, kwargs) as options:
        return model.generate(**options)  # type: ignore[operator]
