"""Converted experts that differ from `Experts` as their family in transformers does."""

from typing import Any

import torch
from torch import Tensor

from riffle8.compat.transformers_internals import apply_expert_gate
from riffle8.nn.experts import Experts, Stack, grouped_product


class FamilyExperts(Experts):
    """With biases, a gate of the family's own or no gate; gpt-oss has the first two."""

    has_bias: bool
    has_gate: bool
    up_proj: Tensor

    def _first_stack(self) -> Tensor:
        return self.gate_up_proj if self.has_gate else self.up_proj

    def _project_down(self, hidden: Tensor, down: Stack, offsets: Tensor) -> Tensor:
        if self.has_bias:
            hidden = hidden + _bias_of_each_row(self.gate_up_proj_bias, offsets, hidden)
        hidden = (
            apply_expert_gate(self.float_class, self, hidden)
            if self.has_gate
            else self.act_fn(hidden)
        )
        y = grouped_product(hidden, down, offsets)
        return y + _bias_of_each_row(self.down_proj_bias, offsets, y) if self.has_bias else y


class Llama4Experts(Experts):
    """Each expert is given every token, scaled by its routing weight, which is mostly zero."""

    is_transposed = True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = hidden_states.reshape(len(self.down_proj), -1, hidden_states.shape[-1])
        experts = torch.arange(len(x), device=x.device).unsqueeze(1)
        # A row of zeros gives zeros, so it chooses no expert, and idle experts are not read.
        choices = torch.where(x.ne(0).any(-1), experts, -1).view(-1, 1)
        return super().forward(x.flatten(0, 1), choices, x.new_ones(choices.shape))


def _bias_of_each_row(bias: Any, offsets: Tensor, y: Tensor) -> Tensor:
    """Zeros for the rows past the last offset, which no expert took."""
    rows = torch.arange(len(y), dtype=offsets.dtype, device=offsets.device)
    experts = torch.searchsorted(offsets, rows, right=True)
    chosen = bias.index_select(0, experts.clamp(max=len(bias) - 1)).to(y.dtype)
    return chosen.masked_fill((experts == len(bias)).unsqueeze(1), 0)
