"""Every native kernel on sizes that fill no vector, tile or panel, against the reference.

`test_cpu_core.py` runs this in a process of its own, on a library built with sanitizers.
"""

import itertools
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

import riffle8 as r8
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.recording import Recording, noting_calls
from riffle8.ops import experts
from riffle8.ops.add_layernorm_quantize import LayerNorm, add_layernorm_quantize
from riffle8.ops.gelu_quantize import gelu_quantize
from riffle8.ops.prompt_attention import prompt_attention
from riffle8.ops.rotary import rotary
from riffle8.ops.target import Target
from tests.support import E4M3, E5M2, core_builds, relative_error, use_core
from tests.support.decoding_ops import AttendCase, Attending, AttendingToCodes, DeltaStep, HeadCase
from tests.support.prompt_cases import HIDINGS, PromptCase

FLOATS = (torch.bfloat16, torch.float32, torch.float16)
SIZES = [(1, 1, 1), (1, 33, 67), (2, 7, 130), (3, 65, 19), (4, 31, 261), (7, 40, 70), (29, 45, 133)]
SIZES += [(m, 17, 9) for m in (5, 6, 8, 9, 10, 11, 12)] + [(205, 35, 21)]
_HEAD_SIZES = (6, 2), (20, 6), (70, 70)  # and how much of each turns
WEIGHTS = [
    ("int8", "row", r8.InputRule()),
    ("int8", "row", r8.InputRule((1, 64))),
    ("int8", (5, 12), r8.InputRule()),
    ("int8", "tensor", r8.InputRule(symmetric=False)),
    ("int8", "row", r8.InputRule(scale=0.03, zero_point=7)),
    ("int8", (3, 20), None),
    (E4M3, "row", r8.InputRule()),
    (E4M3, (128, 128), r8.InputRule(amax_limit=2.0)),
    (E5M2, "row", None),
]


def calls():
    """Functions of no arguments, each with the relative error that its results may have."""
    for (m, n, k), (format, block, rule) in itertools.product(SIZES, WEIGHTS):
        dtype = random.choice(FLOATS)
        x, bias = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype)
        codes = r8.quantize(torch.randn(n, k), format, block, rotation=random.choice((None, 64)))
        w = r8.preshuffle(codes, "cpu").with_inputs(rule)
        out_dtype = (torch.float32, dtype)[m % 2]
        bound = max(torch.finfo(out_dtype).eps, 1e-5)
        yield lambda x=x, w=w, b=bias, to=out_dtype: [r8.linear(x, w, b, out_dtype=to)], bound

    for (m, n, k), dtype in itertools.product(SIZES, (torch.bfloat16, torch.float16)):
        x, bias = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype)
        w = r8.preshuffle(torch.randn(n, k).to(dtype))
        yield lambda x=x, w=w, b=bias: [r8.linear(x, w, b, out_dtype=torch.float32)], 1e-5

    for (m, _, k), block in itertools.product(SIZES[:7], ("row", (1, 64), (1, 5))):
        dtype, format = random.choice(FLOATS), ("int8", E4M3)[m % 2]
        x, y, gain = (torch.randn(shape).to(dtype) for shape in ((m, k), (m, k), k))

        def quantizers(x=x, y=y, gain=gain, target=(format, block)):
            normed, total = r8.add_rmsnorm_quantize(x, y, gain, 1e-6, *target, smooth=gain)
            quantized = (r8.quantize(x, *target), normed, r8.silu_mul_quantize(x, y, *target))
            return [total, *(each.dequantize() for each in quantized)]

        yield quantizers, 1e-3

        def encoders(x=x, y=y, gain=gain, carries=block == "row"):
            floats, norm = Target.floats(x.dtype), LayerNorm(gain, gain, 1e-3, carries, gain)
            return [*add_layernorm_quantize(x, y, norm, floats)[::2], gelu_quantize(x, floats)[0]]

        yield encoders, max(torch.finfo(dtype).eps, 1e-5)

    for (size, _), dtype, hiding in itertools.product(_HEAD_SIZES, FLOATS, HIDINGS):
        tokens, keys, group = random.choice(((1, 3, 1), (5, 33, 7), (45, 70, 3)))
        case = PromptCase(2, 2, group, tokens, keys, size, dtype, hiding, 3.0, True).inputs()
        yield lambda case=case: [prompt_attention(*case)], max(torch.finfo(dtype).eps, 1e-5)

    for (size, turned), dtype in zip(_HEAD_SIZES, FLOATS, strict=True):
        inputs = HeadCase(size=size, turning=turned, dtype=dtype, norms=True).inputs("cpu", 3)
        yield lambda inputs=inputs: rotary(*inputs), max(torch.finfo(dtype).eps, 1e-5)

    for (m, n, k), (format, block, rule) in zip(SIZES[1:], WEIGHTS, strict=False):
        yield (
            experts_call(m, n, k, format, block if isinstance(block, str) else (1, *block), rule),
            1e-5,
        )


def experts_call(m, n, k, format, block, rule):
    x, logits = torch.randn(m, k), torch.randn(m, 5)
    w = r8.preshuffle(r8.quantize(torch.randn(4, n, k), format, block), "cpu").with_inputs(rule)
    target = Target(torch.int8, (7,), "computed", None, 64, None)

    def run():
        weights, choices = experts.route(logits, 3, True, torch.float32)
        rows, offsets = experts.sort_choices(choices, 4)  # so some name no expert
        codes, scales = experts.scatter_quantize(x, rows, target)
        y = r8.grouped_linear(codes.float() / 64, w, offsets)
        return [scales, y, experts.combine(y, rows, weights)]

    return run


def check_decoding():
    for (size, turned), dtype, group in zip(_HEAD_SIZES, FLOATS, (1, 7, 3), strict=True):
        case = AttendCase(3, 2, group, size, turned, dtype, norms=True, length=261, padded=True)
        steps = Attending(case, "cpu"), AttendingToCodes(case, "cpu")
        for each in (*steps, DeltaStep("cpu", 2, 3, group, size, turned, dtype)):
            each.check(each.run())


@dataclass(frozen=True)
class CountingCore(Core):
    """A core that notes which of its kernels have run."""

    ran: set = field(default_factory=set, compare=False)

    def function(self, name, *types):
        run = super().function(name, *types)

        def counted(*arguments):
            self.ran.add(name)
            return run(*arguments)

        return counted


def check_recording():
    """A product takes addresses, and a norm takes floats as well."""
    x, gain = torch.randn(3, 67), torch.randn(67)
    w = r8.preshuffle(r8.quantize(torch.randn(33, 67), "int8"), "cpu")

    def run():
        normed, _ = r8.add_rmsnorm_quantize(x, None, gain, 0.5, "int8", weight_offset=1.0)
        return normed, r8.linear(x, w)

    with noting_calls() as calls:
        normed, y = run()
    x.normal_()
    Recording(calls)()
    assert torch.equal(normed.codes, run()[0].codes)
    assert torch.equal(y, run()[1])


def reference_cases():
    random.seed(0)
    torch.manual_seed(0)
    with r8.use_backend("reference"):
        return [(call, call(), bound) for call, bound in calls()]


def check_kernels(core, cases):
    with use_core(core):
        for number, (call, results, bound) in enumerate(cases):
            for actual, expected in zip(call(), results, strict=True):
                assert relative_error(actual, expected) <= bound, (core.isa, number)
        check_decoding()


def main(folder, names):
    torch.set_num_threads(2)
    cases = reference_cases()
    for core in (each for each in core_builds.load(folder) if each.isa in names):
        counting = CountingCore(core.library, core.isa)
        check_kernels(counting, cases)
        with use_core(counting):
            check_recording()
        print(core.isa, *sorted(counting.ran))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
