"""What compiles for each architecture of docs/hardware.md, and into which instructions."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.formats import FORMATS
from riffle8.hardware import ARCHITECTURES, RUN_WITH_TRITON
from riffle8.layouts import LAYOUTS
from riffle8.problem import GroupedLinearProblem, LinearProblem, QuantizeProblem, ScaleProblem
from riffle8.tools.compile import (
    ADD_SPLITS,
    SHAPES,
    default_builds,
    layer_problems,
    surrounding_problems,
)
from riffle8.tools.resources import resources_of
from tests.support import CDNA, E4M3, E4M3_FNUZ, E5M2
from tests.support.amd_emulator import emulate
from tests.support.child_python import run_python
from tests.support.older_gpus import OLDER_GPUS

pytest.importorskip("triton")

BF16, INT8 = torch.bfloat16, torch.int8
GPUS = [name for name, each in ARCHITECTURES.items() if each.is_gpu]
# In mnemonics of any vendor. tcgen05 names only the family of its formats.
FP8_NAMES, INT8_NAMES = r"fp8|bf8|f8f6f4|e4m3|e5m2", r"i8$|_iu8|\.s8"
matrix, releases, sweep = pytest.mark.matrix, pytest.mark.releases, pytest.mark.sweep


def product(hardware, m, dtype, shape=(4096, 4096), block="row", layout=None):
    order = LAYOUTS[layout or hardware.layout]
    problems = layer_problems(hardware, shape, m, dtype, block, order)
    return next(each for each in problems if isinstance(each, LinearProblem))


def plain_problems(hardware):
    """Each plain kernel, and each of the ways in which the product treats its operands."""
    fp8, foreign = (E4M3_FNUZ, E4M3) if hardware.fnuz else (E4M3, E4M3_FNUZ)
    rows = QuantizeProblem(hardware, (64, 4096), BF16, FORMATS[fp8], (1, 4096))
    whole = replace(rows, block=rows.shape)
    yield from (rows, whole, ScaleProblem(rows), ScaleProblem(whole))
    yield replace(rows, format=FORMATS[INT8], zero_point=True)
    yield replace(rows, format=FORMATS[E5M2], stochastic=True)
    yield from surrounding_problems(product(hardware, 64, fp8, block=(128, 128)))
    yield product(hardware, 4096, fp8)
    yield replace(product(hardware, 4096, INT8), zero_point=True, bias_dtype=BF16)
    yield replace(
        product(hardware, 16, fp8, (4096, 1024), (128, 128)), out_dtype=fp8, returns_amax=True
    )
    yield replace(product(hardware, 1, fp8), x_dtype=BF16, x_block=None)
    yield product(hardware, 16, foreign, (512, 4096))


def check_plain_kernel(build, hardware):
    problem, binary = build.problems[0], build.program.compile(hardware)
    resources, code = resources_of(binary), binary.asm.get("amdgcn") or binary.asm["ptx"]
    assert resources.shared_bytes <= hardware.shared_memory, problem
    if hardware.vendor == "amd":
        assert re.search(rf"\.wavefront_size: +{hardware.lanes}\b", code)
        assert not re.search(r"nvvm|griddepcontrol", binary.asm["llir"])
    if hardware.fp8 is None:
        assert not re.search(rf"^\s+\w[\w.:]*({FP8_NAMES})", code, re.MULTILINE), problem

    problem = getattr(problem, "linear", problem)
    if isinstance(problem, LinearProblem) and build.kernel != ADD_SPLITS:
        assert resources.matrix_instructions, problem
        native = {INT8: INT8_NAMES, hardware.fp8: FP8_NAMES}.get(problem.x_dtype, r"f16")
        if hardware.vendor == "nvidia" and problem.m < 64 and native == FP8_NAMES:
            native += "|f16"  # from sm_90 on, FP8 has only instructions of 64 rows
        assert all(re.search(native, each) for each in resources.matrix_instructions), problem


@matrix
@pytest.mark.parametrize("arch", GPUS)
def test_the_plain_triton_kernels_compile_and_fit(arch):
    hardware = r8.capabilities(arch)
    builds = default_builds(plain_problems(hardware), "gpu")
    every_kernel = {ADD_SPLITS, *(each.name for each in BACKENDS["gpu"].kernels)}
    assert {each.kernel for each in builds} == every_kernel
    for build in builds:
        check_plain_kernel(build, hardware)


@matrix
@releases
@pytest.mark.parametrize("arch", ["sm_86", "sm_100", "sm_120", "gfx1200"])
def test_each_kind_of_matrix_unit_gets_its_own_instructions(arch):
    hardware = r8.capabilities(arch)
    widened = replace(product(hardware, 1, E4M3, (4096, 1024)), x_dtype=BF16, x_block=None)
    problems = product(hardware, 4096, E4M3), product(hardware, 4096, INT8), widened
    for build in default_builds(problems, "gpu"):
        check_plain_kernel(build, hardware)


@pytest.mark.parametrize("arch", ["gfx90a:sramecc+:xnack-", "gfx1151"])
def test_a_gpu_without_fp8_is_given_no_fp8_instruction(arch):
    hardware = r8.capabilities(arch)
    builds = default_builds(layer_problems(hardware, (256, 256), 16, E4M3, "row", LAYOUTS["plain"]))
    assert [each.kernel for each in builds] == ["gpu.linear", "gpu.quantize"]
    for build in builds:
        check_plain_kernel(build, hardware)


def test_an_unknown_architecture_gets_the_plain_backend():
    unknown = product(r8.capabilities("gfx960"), 4096, E4M3, layout="mfma16")
    assert [each.kernel for each in default_builds([unknown])] == ["gpu.linear"]


def test_fp8_is_the_devices_own_dialect():
    for arch, dtype in [("gfx942:sramecc+:xnack-", E4M3_FNUZ), ("gfx950", E4M3), ("gfx90a", E4M3)]:
        with emulate(arch), r8.use_backend("reference"):
            assert r8.quantize(torch.ones(1, 1), "fp8").codes.dtype == dtype


# Past 64, a configuration depends on M only through its count of tiles, which are 64 rows or more.
EVERY_M = (*range(1, 65), *range(128, 4097, 64))


def default_cdna_builds(arch, dtype, row_counts, block="row", layout=None):
    hardware = r8.capabilities(arch)
    dtype = hardware.fp8 if dtype == "fp8" else dtype
    builds = default_builds(
        product(hardware, m, dtype, shape, block, layout) for shape in SHAPES for m in row_counts
    )
    return [build for build in builds if build.kernel != ADD_SPLITS]


@matrix
@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize(
    ("dtype", "block", "layout", "row_counts", "expected"),
    [
        ("fp8", "row", "mfma16", EVERY_M, r"_16x16x\d+_(fp8_fp8|f8f6f4)"),
        (INT8, "row", "mfma16", EVERY_M, r"_16x16x\d+_i8"),
        # Of the others, the tiles that need the most registers.
        ("fp8", (128, 128), "mfma16", (64, 4096), r"_16x16x\d+_(fp8_fp8|f8f6f4)"),
        ("fp8", "row", "mfma32", (64, 4096), r"_32x32x\d+_(fp8_fp8|f8f6f4)"),
        (BF16, None, "mfma16", (64, 4096), r"_16x16x\d+_bf16"),
    ],
    ids=["fp8", "int8", "fp8 blocks", "fp8 mfma32", "bf16"],
)
def test_default_cdna_kernels_are_native_spill_nothing_and_fit(
    arch, dtype, block, layout, row_counts, expected
):
    for build in default_cdna_builds(arch, dtype, row_counts, block, layout):
        resources, config = build.compile(), build.config
        assert build.kernel.startswith("cdna.")
        (mnemonic,) = resources.matrix_instructions
        assert re.search(expected, mnemonic), config
        assert resources.spilled_bytes == 0, config
        assert resources.shared_bytes <= r8.capabilities(arch).shared_memory, config
        # LDS holds x's two buffers or the waves' sums. Only the largest tiles put weights there.
        is_large = build.kernel.endswith("large_m")
        held = 2 * 128 if is_large else config.waves * config.tile_n * 4
        rows = config.tile_m + config.tile_n * (config.tile_m == 256)
        assert resources.shared_bytes <= rows * held, config


@sweep
@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize("layout", ["mfma16", "mfma32"])
@pytest.mark.parametrize("block", ["row", (128, 128)], ids=str)
@pytest.mark.parametrize("kind", ["weight-only", "experts", "weight-only experts"])
def test_no_default_for_experts_or_16_bit_inputs_spills(arch, layout, block, kind):
    hardware = r8.capabilities(arch)
    problems = [
        product(hardware, 2**power, hardware.fp8, block=block, layout=layout) for power in range(15)
    ]
    if "weight-only" in kind:
        problems = [replace(each, x_dtype=BF16, x_block=None) for each in problems]
    if "experts" in kind:
        problems = [GroupedLinearProblem(each, 8) for each in problems]
    for build in default_builds(problems):
        resources = build.compile()
        assert build.kernel.startswith("cdna.") or build.kernel == ADD_SPLITS
        assert resources.spilled_bytes == 0, build.config
        assert resources.shared_bytes <= hardware.shared_memory, build.config


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        pytest.param(E4M3, {"out_dtype": torch.float32, "bias_dtype": torch.float32}, marks=sweep),
        pytest.param(E4M3, {"out_dtype": E4M3, "returns_amax": True}, marks=sweep),
        pytest.param(E4M3, {"x_dtype": E5M2}, marks=sweep),
        pytest.param(INT8, {"zero_point": True}, marks=sweep),
        pytest.param(INT8, {"out_dtype": E4M3_FNUZ, "returns_amax": True}, marks=sweep),
        pytest.param(
            INT8,
            {"zero_point": True, "out_dtype": INT8, "returns_amax": True},
            marks=[matrix, releases],
        ),
        pytest.param(BF16, {}, marks=sweep),
    ],
    ids=str,
)
def test_no_epilogue_spills_from_gfx950s_largest_tiles(dtype, changes):
    problem = product(r8.capabilities("gfx950"), 8192, dtype, (8191, 4100))
    (build,) = default_builds([replace(problem, **{"bias_dtype": BF16} | changes)])
    assert (build.config.tile_m, build.compile().spilled_bytes) == (256, 0)


@releases
def test_gfx950s_largest_tiles_fetch_a_third_less_than_the_next():
    hardware, kernel = r8.capabilities("gfx950"), BACKENDS["cdna"].kernels[1]
    problem = product(hardware, 4096, E4M3)
    best, second = (
        resources_of(kernel.program(problem, config).compile(hardware))
        for config in kernel.configs(problem)[:2]
    )
    assert best.spilled_bytes == 0
    assert best.main_loop.bytes_per_operation == (256 + 256) / (2 * 256 * 256)
    assert second.main_loop.bytes_per_operation == (128 + 256) / (2 * 128 * 256)


@releases
def test_fp8_is_widened_alike_whichever_gpu_a_process_compiled_for_first(tmp_path):
    """Under Triton 3.6, gfx1200 would get gfx950's instruction, on which LLVM ends the process."""
    program = (
        "import torch, riffle8 as r8; from riffle8.formats import FORMATS;"
        "from riffle8.problem import DequantizeProblem as P;"
        "from riffle8.tools.compile import default_builds;"
        "gpus = map(r8.capabilities, ('gfx950', 'gfx1200', 'gfx942'));"
        "problems = [P(each, (1, 8), FORMATS[each.fp8], (1, 8), torch.half) for each in gpus];"
        "builds = [default_builds([each])[0].program.compile(each.hardware) for each in problems];"
        "print(builds[-1].asm['amdgcn'])"
    )
    code = run_python("-c", program, TRITON_CACHE_DIR=str(tmp_path)).stdout
    assert "v_cvt_pk_f32_fp8" in code


@pytest.mark.parametrize("arch", CDNA)
def test_a_few_rows_occupy_every_compute_unit(arch):
    for build in default_cdna_builds(arch, "fp8", range(1, 65)):
        for problem in build.problems:
            assert build.config.programs(problem) >= {"gfx942": 304, "gfx950": 256}[arch]


@pytest.mark.parametrize("arch", CDNA)
def test_a_new_m_seldom_compiles_anything(arch):
    hardware = r8.capabilities(arch)
    assert len(default_builds(product(hardware, m, INT8) for m in EVERY_M)) <= 10


def test_the_docs_list_every_architecture():
    page = (Path(__file__).parents[2] / "docs" / "hardware.md").read_text()
    states = "Run|Run on an H100|Emulated|Compiled"
    rows = dict(re.findall(rf"^\| `(\w+)`.*\| ({states}) \|$", page, re.MULTILINE))
    assert rows == {
        name: "Run" if each.has_been_run else "Emulated" if name in CDNA else "Compiled"
        for name, each in ARCHITECTURES.items()
    } | dict.fromkeys(OLDER_GPUS, "Run on an H100")
    for arch, tritons in RUN_WITH_TRITON.items():
        assert f"`{arch}` with Triton {' and '.join(tritons)}" in page
