"""Building the kernels that a GPU would be given by default, on a machine without that GPU."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from riffle8.backends import BACKENDS
from riffle8.blocks import Block, resolve_block
from riffle8.formats import FORMATS, HALF_DTYPES, dtype_name
from riffle8.hardware import ARCHITECTURES, RELATIVES, Capabilities
from riffle8.layouts import Layout
from riffle8.ops.choice import backends_from, willing_kernels
from riffle8.problem import (
    AttendProblem,
    CombineProblem,
    DeltaHeads,
    DeltaProblem,
    DequantizeProblem,
    GeluQuantizeProblem,
    GroupedLinearProblem,
    Heads,
    LayerNormQuantizeProblem,
    LinearProblem,
    NormQuantizeProblem,
    Problem,
    QuantizeLinearProblem,
    QuantizeProblem,
    RotaryProblem,
    RouteProblem,
    ScatterQuantizeProblem,
    SiluQuantizeProblem,
    SortProblem,
)
from riffle8.tools.resources import Resources, resources_of

# Llama-3-8B's, as N x K: merged QKV, attention's output, merged gate and up, and down.
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROW_COUNTS = tuple(2**power for power in range(13))
ADD_SPLITS = "gpu.add_splits"  # the second launch of a product whose K is split
_DELTA_HEADS = DeltaHeads(
    16, 2, 128, 128, (0, 2048, 4096, 8192, 12288, 12416), (128, 128, 256, 256, 2, 2), 12448, 1e-6
)
_HEADS = Heads(32, 8, 128, key_start=4096, value_start=5120, width=6144)
_EXPERTS, _TOP_K = 8, 2


@dataclass
class Build:
    """One binary, and the problems that it serves."""

    kernel: str
    config: object
    program: Any
    problems: list[Problem] = field(default_factory=list)

    def compile(self) -> Resources:
        return resources_of(self.program.compile(self.problems[0].hardware))


def layer_problems(
    hardware: Capabilities,
    shape: tuple[int, int],
    m: int,
    dtype: torch.dtype,
    block: str | Block,
    layout: Layout,
) -> Iterator[Problem]:
    """What a layer with this weight runs on m rows of bfloat16, or of a 16-bit weight's dtype."""
    n, k = shape
    if dtype not in FORMATS:
        yield LinearProblem(hardware, m, n, k, dtype, None, dtype, None, layout, dtype)
        return
    rows, columns = map(min, resolve_block(block, shape), shape)
    inputs = QuantizeProblem(hardware, (m, k), torch.bfloat16, FORMATS[dtype], (1, columns))
    product = LinearProblem(
        hardware, m, n, k, dtype, (1, columns), dtype, (rows, columns), layout, torch.bfloat16
    )
    yield from (inputs, product, QuantizeLinearProblem(inputs, product))


def surrounding_problems(product: LinearProblem) -> Iterator[Problem]:
    """What else a model runs around an 8-bit product, and to make its weight."""
    hardware, format, half = product.hardware, FORMATS[product.w_dtype], torch.bfloat16
    m, n, k = product.m, product.n, product.k
    assert product.x_block is not None
    assert product.w_block is not None
    inputs = QuantizeProblem(hardware, (m, k), half, format, product.x_block)
    yield replace(inputs, shape=(n, k), block=product.w_block)
    yield DequantizeProblem(hardware, (n, k), format, product.w_block, half)
    for each in [inputs] if format.is_float else [inputs, replace(inputs, rotation=64)]:
        yield each
        yield NormQuantizeProblem(each, half, None, has_residual=True)
        yield SiluQuantizeProblem(each, row_stride=2 * k)
        yield LayerNormQuantizeProblem(each, (*[half] * 5, None, None, half), True)
        yield GeluQuantizeProblem(each, "gelu")
        yield ScatterQuantizeProblem(each, _TOP_K)
    rotary = RotaryProblem(hardware, 1, m, _HEADS, half, 128, half, 1, 128, has_norms=False)
    yield rotary
    for batch in (1, 256):
        step = replace(rotary, batch=batch, tokens=1)
        attend = AttendProblem(step, None, 128**-0.5, has_starts=True, has_mask=True)
        yield from (attend, replace(attend, quantized=not format.is_float))
    yield DeltaProblem(hardware, 1, _DELTA_HEADS, 4, (*[half] * 6, torch.float32))
    yield RouteProblem(hardware, m, _EXPERTS, _TOP_K, True, half, torch.float32)
    yield SortProblem(hardware, m * _TOP_K, _EXPERTS, torch.int64)
    yield GroupedLinearProblem(replace(product, m=m * _TOP_K), _EXPERTS)
    yield CombineProblem(hardware, m, _TOP_K, n, half, torch.float32)


def default_builds(problems: Iterable[Problem], first: str | None = None) -> list[Build]:
    """The distinct binaries that untuned choice gives `problems`, from the backend `first` down."""
    from riffle8.backends.gpu.split_k import adding_program  # it imports Triton

    builds: dict[object, Build] = {}
    for problem in problems:
        if (kernel := _gpu_kernel(problem, first, [])) is None:
            continue
        config = kernel.default_config(problem)
        launched = [Build(kernel.name, config, kernel.program(problem, config))]
        if isinstance(problem, LinearProblem) and (splits := getattr(config, "splits", 1)) > 1:
            launched.append(Build(ADD_SPLITS, f"{splits} splits", adding_program(problem, splits)))
        for build in launched:
            builds.setdefault(build.program, build).problems.append(problem)
    return sorted(builds.values(), key=lambda build: build.kernel)


def model_builds(
    hardware: Capabilities,
    shapes: Sequence[tuple[int, int]],
    row_counts: Sequence[int],
    dtypes: Sequence[torch.dtype],
    block: str | Block,
    layout: Layout,
    first: str | None,
    *,
    weight_only: bool = False,
    experts: int | None = None,
) -> list[Build]:
    """Every layer's kernels, and the surrounding ones for the first shape and the first M.

    With `weight_only` or `experts`, only the products, of that kind.
    """
    if not hardware.is_gpu:
        raise ValueError(f"{hardware.arch} is no GPU; its native core is built with the package")
    # The compiler ends the process on a name that it does not know.
    known = [*(name for name, each in ARCHITECTURES.items() if each.is_gpu), *RELATIVES]
    if hardware.arch not in known:
        names = ", ".join(known)
        raise ValueError(f"cannot compile for {hardware.arch}; the architectures are {names}")
    if first is not None and first not in BACKENDS:
        raise ValueError(f"unknown backend {first!r}; the backends are {', '.join(BACKENDS)}")
    for name in (first or "gpu", "gpu"):
        if reason := BACKENDS[name].unavailable(hardware):
            raise ValueError(f"the {name} backend cannot serve {hardware.arch}: it {reason}")
    problems: list[Problem] = []
    gaps: list[str] = []
    for dtype in dtypes:
        if dtype not in (*FORMATS, *HALF_DTYPES):
            raise ValueError(f"kernels take weights of 8 or 16 bits, not {dtype_name(dtype)}")
        layers = [
            problem
            for shape in shapes
            for m in row_counts
            for problem in layer_problems(hardware, shape, m, dtype, block, layout)
        ]
        products = [each for each in layers if isinstance(each, LinearProblem)]
        if weight_only and dtype in FORMATS:
            products = [replace(each, x_dtype=torch.bfloat16, x_block=None) for each in products]
        wanted = [GroupedLinearProblem(each, experts) if experts else each for each in products]
        if experts or weight_only or dtype not in FORMATS:
            problems += wanted
        else:
            problems += [*layers, *surrounding_problems(products[0])]
        gaps += [gap for each in wanted if (gap := _why_no_gpu_kernel(each, first))][:1]
    if not (builds := default_builds(problems, first)):
        raise ValueError(gaps[0])
    for gap in gaps:
        warnings.warn(gap, stacklevel=2)
    return builds


def _gpu_kernel(problem: Problem, first: str | None, passed_over: list[tuple[str, str]]) -> Any:
    from riffle8.backends.gpu.program import TritonKernel

    kernel = next(willing_kernels(problem, backends_from(first), passed_over), None)
    return kernel if isinstance(kernel, TritonKernel) else None


def _why_no_gpu_kernel(problem: Problem, first: str | None) -> str | None:
    passed_over: list[tuple[str, str]] = []
    if _gpu_kernel(problem, first, passed_over):
        return None
    reasons = "".join(f"; not {name}: {reason}" for name, reason in passed_over)
    return f"no GPU kernel takes {problem}{reasons}"
