"""riffle8's pass on small graphs, as Inductor hands them over. No engine is started."""

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.integrations.engines.products import engine_linear
from riffle8.tensor import oriented

K = 128


def norm(x, gain, *rest):
    return torch.ops.vllm_ir.rms_norm(x, gain, 1e-5, *rest)


def add_norm(x, gain):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, x * 3, gain, 1e-5)


def norm_then_product(x, gain, product):
    return product(norm(x, gain))


def sum_read_before_the_product(x, gain, product):
    normed, total = add_norm(x, gain)
    return total.sin(), product(normed), total


def gemmas_norm(x, gain, product):
    return product(add_norm(x, gain.float() + 1)[0])


def norm_read_twice(x, gain, product):
    normed = add_norm(x, gain)[0]
    return product(normed), normed


def product_of_the_sum(x, gain, product):
    return product(add_norm(x, gain)[1])


def norm_over_part_of_a_row(x, gain, product):
    return product(norm(x, gain, K // 2))


def norm_without_a_weight(x, gain, product):
    return product(norm(x, None))


def silu_then_product(x, gain, product):
    both = torch.cat([x, x * gain], -1).sin()
    return product(F.silu(both[..., :K]) * both[..., K:])


def silu_of_the_second_half(x, gain, product):
    both = torch.cat([x, x * gain], -1).sin()
    return product(F.silu(both[..., K:]) * both[..., :K])


def silu_of_every_other_column(x, gain, product):
    both = torch.cat([x, x * gain], -1).sin()
    return product(F.silu(both[..., ::2]) * both[..., 1::2])


def gelu_then_product(x, gain, product):
    both = torch.cat([x, x * gain], -1).sin()
    return product(F.gelu(both[..., :K]) * both[..., K:])


CASES = {
    norm_then_product: "engine_rmsnorm_linear",
    sum_read_before_the_product: "engine_rmsnorm_linear",
    gemmas_norm: "engine_rmsnorm_linear",
    silu_then_product: "engine_silu_mul_linear",
    norm_read_twice: "engine_linear",
    product_of_the_sum: "engine_linear",
    norm_over_part_of_a_row: "engine_linear",
    norm_without_a_weight: "engine_linear",
    silu_of_the_second_half: "engine_linear",
    silu_of_every_other_column: "engine_linear",
    gelu_then_product: "engine_linear",
}


def fuse(case, dtype):
    """riffle8's operators after the pass, and the results before and after it."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    from riffle8.integrations.engines.vllm_fusion import FusionPass

    w = oriented(r8.preshuffle(r8.quantize(torch.randn(48, K, dtype=dtype), "int8", rotation=64)))

    def function(x, gain, bias, packed, scale, sums):
        stored = w._replace(packed=packed, scale=scale, code_sums=sums)
        return case(x, gain, lambda each: engine_linear(each, stored, bias))

    floats = [torch.randn(shape, dtype=dtype) for shape in ((5, K), K, 48)]
    inputs = (*floats, w.packed, w.scale, w.code_sums)
    module = make_fx(function, select_decomp_table(), "fake")(*inputs)
    module.graph.eliminate_dead_code()
    before = module(*inputs)
    FusionPass()(module.graph)
    module.graph.lint()
    module.recompile()
    names = [str(node.target).split(".") for node in module.graph.nodes]
    return [name[1] for name in names if name[0] == "riffle8"], before, module(*inputs)


@pytest.fixture(scope="module")
def remote(vllm):
    with vllm.process() as process:
        yield process


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_only_what_a_kernel_computes_is_fused(remote, case, dtype):
    operators, before, after = remote.run(lambda _: fuse(case, dtype))
    assert operators == [CASES[case]]
    pairs = zip(before, after, strict=True) if isinstance(before, tuple) else [(before, after)]
    for expected, found in pairs:
        assert (found.float() - expected).norm() < 0.02 * expected.float().norm()


def test_a_users_own_pass_still_runs_and_is_in_the_key(remote):
    def run(_):
        from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
        from vllm.config.utils import Range, normalize_value

        from riffle8.integrations.engines.vllm_fusion import FusionPass

        seen, graph = [], torch.fx.Graph()
        ours = FusionPass(CallableInductorPass(seen.append, uuid="theirs"))
        with pass_context(Range(1, 8)):
            ours(graph)
        return seen == [graph], normalize_value(ours) != normalize_value(FusionPass())

    assert remote.run(run) == (True, True)
