"""torch's own products on operands of the same sizes. None of them adds a bias or quantizes x."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.blocks import ceil_div
from riffle8.compat.torch_internals import int_mm, scaled_mm
from riffle8.tools.profile.operands import Bench, rotated
from riffle8.tools.profile.roofline import Cost
from riffle8.tools.timing import Contender


class Peer(NamedTuple):
    name: str
    call: Contender
    cost: Cost


def find_peers(bench: Bench) -> Iterator[Peer]:
    product = bench.product
    m, n, k = product.m, product.n, product.k
    floats, halves = bench.x_floats.bfloat16(), [each for each, _ in rotated(bench.w_floats)]
    yield Peer(
        "bf16",
        lambda index: F.linear(floats, halves[index % len(halves)]),
        Cost(2 * m * n * k, 2 * (m * k + n * k + m * n), in_8_bits=False),
    )
    if product.weight_only:
        return

    x, weights = bench.operands.x, [each.T for each, _ in rotated(bench.w_codes)]
    if product.is_integer:
        yield Peer(
            "_int_mm, unscaled",
            lambda index: int_mm(x, weights[index % len(weights)]),
            Cost.of(product, m * k + n * k + 4 * m * n),
        )
        return

    def scales(*shape: int) -> Tensor:
        return torch.full(shape, 0.01, dtype=torch.float32, device=bench.device)

    def peer(kind: str, x_scale: Tensor, w_scale: Tensor, fast_accum: bool) -> Peer:
        def call(index: int) -> Tensor:
            w = weights[index % len(weights)]
            return scaled_mm(
                x, w, x_scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
            )

        moved = m * k + n * k + 2 * m * n + x_scale.nbytes + w_scale.nbytes
        return Peer(f"_scaled_mm, {kind}", call, Cost.of(product, moved))

    yield peer("row scales", scales(m, 1), scales(1, n), product.fast_accum)
    yield peer("one scale", scales(), scales(), product.fast_accum)
    if product.scales_vary_along_k:
        # Blocks of 1 x 128 in x and 128 x 128 in w, with the strides that cuBLAS reads.
        steps = ceil_div(k, 128)
        yield peer("block scales", scales(steps, m).T, scales(ceil_div(n, 128), steps).T, False)
