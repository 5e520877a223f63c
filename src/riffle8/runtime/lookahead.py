"""Starting the next step while transformers still asks whether there is to be one.

Its loop waits for the device after every token, and only then prepares the next step, which would
leave a GPU idle for a tenth of the time. Stopping criteria are shown the token before that wait.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteria, StoppingCriteriaList

from riffle8.runtime.prompt import context_length


class _Lookahead(StoppingCriteria):
    """Never stops anything."""

    def __init__(
        self, run_ahead: Callable[[Tensor, int], None], model: Any, options: dict[str, Any]
    ) -> None:
        self._run_ahead, self._tokens_seen = run_ahead, 0
        settings = options.get("generation_config") or model.generation_config
        self._new_tokens = options.get("max_new_tokens") or settings.max_new_tokens
        # A step that turns out not to be wanted must not index past a table either.
        self._context = context_length(model.config) or 2**31
        self._vocabulary = model.get_input_embeddings().num_embeddings

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._tokens_seen += 1
        if self._tokens_seen != self._new_tokens:
            self._run_ahead(input_ids[:, -1:].clamp(0, self._vocabulary - 1), self._context)
        return False


def with_lookahead(
    run_ahead: Callable[[Tensor, int], None], model: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """`generate`'s options, with one more stopping criterion where that is safe."""
    is_usual = (
        type(model).generate is GenerationMixin.generate
        and isinstance(model.get_input_embeddings(), torch.nn.Embedding)
        and options.get("custom_generate") is None
        and options.get("position_ids") is None  # these may be further on than the cache is long
        # Collectives in a graph and outside it would be in flight together.
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())
    )
    if not is_usual:
        return options
    criteria = (*(options.get("stopping_criteria") or ()), _Lookahead(run_ahead, model, options))
    return options | {"stopping_criteria": StoppingCriteriaList(criteria)}
