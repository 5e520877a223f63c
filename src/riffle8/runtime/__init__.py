"""The cache, captured decoding steps, and generation."""

from typing import Any

from torch import Tensor, nn

from riffle8.runtime.prompt import check_prompt


def generate(model: Any, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    """`model.generate(input_ids, **kwargs)`, after a check of the prompt.

    A model that was not fused has its steps captured for the length of the call.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    # An adapter library's wrapper hands generation to the model inside it.
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if input_ids is not None:
        name = getattr(inner, "main_input_name", "input_ids")
        if name == "input_ids":
            check_prompt(inner, input_ids, kwargs)
        kwargs[name] = input_ids

    from riffle8.runtime.generation import steps_captured  # imports transformers

    with steps_captured(inner):
        return model.generate(**kwargs)  # type: ignore[operator]
