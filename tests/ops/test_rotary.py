import pytest
import torch
import torch.nn.functional as F
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from riffle8.ops.arguments import form_of
from riffle8.ops.rotary import plan_rotary, rotary
from riffle8.problem import Heads


@pytest.mark.parametrize(
    ("batch", "tokens", "size", "rotary_size", "normed", "position", "dtype"),
    [
        (1, 1, 128, 128, False, 17, torch.bfloat16),
        (3, 1, 64, 64, True, 39, torch.float32),
        (2, 37, 128, 128, True, None, torch.bfloat16),
        (3, 5, 96, 72, False, 2, torch.float32),
        (2, 5, 20, 6, True, None, torch.float16),
    ],
)
def test_it_matches_transformers_and_writes_only_the_new_positions(
    target, batch, tokens, size, rotary_size, normed, position, dtype
):
    def floats(*shape):
        return torch.randn(shape, device=target.device).to(dtype)

    heads = Heads(6, 2, size, 6 * size + 8, 8 * size + 24, 10 * size + 24, 1e-2, 1.0)
    projected = floats(batch, tokens, heads.width)
    cos, sin = (floats(1 if batch == 2 else batch, tokens, rotary_size) for _ in range(2))
    norms = (floats(size), floats(size)) if normed else None
    cache = floats(batch, 2, 40, size), floats(batch, 2, 40, size)
    expected_cache = [each.double() for each in cache]
    start = None if position is None else torch.tensor(position, device=target.device)
    queries = rotary(projected, heads, (cos, sin), norms, *cache, start)

    q, k, v = (
        projected.narrow(2, first, count * size)
        .double()
        .unflatten(2, (count, size))
        .transpose(1, 2)
        for first, count in ((0, 6), (heads.key_start, 2), (heads.value_start, 2))
    )
    if normed:
        q, k = (
            F.rms_norm(x, (size,), w.double() + 1, 1e-2) for x, w in zip((q, k), norms, strict=True)
        )
    q, k = apply_rotary_pos_emb(q, k, cos.double(), sin.double())
    for whole, new in zip(expected_cache, (k, v), strict=True):
        whole.narrow(2, position or 0, tokens).copy_(new)
    expected = [each.to(dtype) for each in (q.transpose(1, 2), *expected_cache)]
    torch.testing.assert_close([queries, *cache], expected)

    forms = [each and tuple(map(form_of, each)) for each in ((cos, sin), norms, cache)]
    choice = plan_rotary(heads, form_of(projected), *forms, start is not None)
    assert choice.kernel == "gpu.rotary" or target.backend not in ("gpu", "hopper")
    assert choice.kernel == "cpu.rotary" or not target.isa
