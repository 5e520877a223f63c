"""Random inputs for a prompt's attention, and its result worked out in float64."""

import dataclasses

import torch

from tests.support.decoding_ops import Case

HIDINGS = ("nothing", "causal", "padding", "flags", "bias")


@dataclasses.dataclass(frozen=True)
class PromptCase(Case):
    batch: int = 2
    key_heads: int = 2
    group: int = 3
    tokens: int = 50
    keys: int = 70
    size: int = 64
    dtype: torch.dtype = torch.float32
    hiding: str = "causal"
    softcap: float | None = None
    sinks: bool = False

    def inputs(self):
        """The operation's arguments. Queries and values lie in wider matrices, token by token."""
        batch, heads, size = self.batch, self.key_heads * self.group, self.size

        def floats(*shape):
            return torch.randn(shape).to(self.dtype)

        def within_projection(tokens, count):
            wide = floats(batch, tokens, count * size + 3)
            return wide[..., 3:].unflatten(2, (count, size)).transpose(1, 2)

        is_seen = torch.rand(batch, 1, self.tokens, self.keys) > 0.4
        is_seen[0, 0, 0] = False  # a query that sees nothing
        starts = torch.linspace(self.keys - 1, 0, batch).view(-1, 1, 1, 1)
        mask = {
            "padding": torch.arange(self.keys) >= starts,
            "flags": is_seen,
            "bias": floats(1, heads, self.tokens, self.keys).where(is_seen, -torch.inf),
        }.get(self.hiding)
        return (
            within_projection(self.tokens, heads),
            floats(batch, self.key_heads, self.keys, size),
            within_projection(self.keys, self.key_heads),
            mask,
            floats(heads) if self.sinks else None,
            2 / size**0.5,
            self.softcap,
            self.hiding == "causal",
        )


def exact_attention(queries, keys, values, mask, sinks, scale, softcap, is_causal):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
    logits = queries.double() @ keys.mT * scale
    weights = (logits if softcap is None else (logits / softcap).tanh() * softcap).exp()
    if mask is not None:
        weights *= mask if mask.dtype is torch.bool else mask.double().exp()
    weights = weights.tril() if is_causal else weights
    total = weights.sum(-1, True) + (0 if sinks is None else sinks.double().exp().view(-1, 1, 1))
    return (weights @ values / total.clamp_min(1e-300)).transpose(1, 2).flatten(2)
