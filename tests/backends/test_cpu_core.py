"""What is particular to the native core. The common tests run on each of its instruction sets."""

import functools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import riffle8 as r8
from riffle8.backends.cpu import build, core
from riffle8.backends.kernel import LinearOperands
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.formats import FORMATS
from riffle8.ops import add_rmsnorm_quantize as norm_ops
from riffle8.ops import linear as linear_ops
from riffle8.ops import silu_mul_quantize as silu_ops
from riffle8.ops.gelu_quantize import gelu_quantize
from riffle8.ops.prompt_attention import prompt_attention
from riffle8.ops.target import Target
from riffle8.tensor import oriented
from tests.support import (
    E4M3,
    E5M2,
    arm_core,
    assert_equal,
    assert_product,
    core_builds,
    exact_values,
    installed_cores,
    kernels,
    packed_weight,
    ragged_shapes,
    same_bits,
    use_core,
)
from tests.support.child_python import run_python
from tests.support.decoding_ops import AttendCase, Attending

ROOT = Path(__file__).parents[2]
F32, CPU = torch.float32, torch.device("cpu")
needs_core = pytest.mark.core
EVERY_KERNEL = (
    "add_layernorm_quantize add_rmsnorm_quantize attend combine gated_delta grouped_linear "
    "linear_16bit linear_float linear_int8 prompt_attention quantize replay rotary route "
    "scatter_quantize silu_mul_quantize sort_choices"
)


def int8_codes(codes):
    return r8.from_codes(codes.to(torch.int8), 1.0, "tensor", dtype=F32)


@needs_core
def test_auto_is_grouped_int8_in_one_call():
    assert resolve_scheme("auto", CPU) is SCHEMES["int8-group"]
    w = SCHEMES["int8-group"].pack(torch.randn(40, 200))
    assert w.layout_name == "cpu"
    assert kernels(torch.randn(3, 200), w) == ["cpu.quantize_linear"]


def test_without_the_core_torch_multiplies_plain_weights_and_explain_says_why():
    with use_core("was not built: no compiler"):
        assert resolve_scheme("auto", CPU) is SCHEMES["int8"]
        x, w = torch.randn(3, 200), packed_weight(40, 200)
        assert w.layout_name == "plain"
        assert kernels(x, w) == ["reference.quantize", "cpu.linear_widening"]
        assert "not cpu.linear: the native core was not built: no compiler" in r8.explain(x, w)


def test_every_pair_of_int8_codes_is_exact_against_the_extreme_weights(native):
    """These are all the ways in which two neighbouring byte products can saturate."""
    codes = torch.arange(-128, 128)
    x = torch.cartesian_prod(codes, codes).view(-1, 8)
    w = torch.cartesian_prod(*[torch.tensor([-128, 127])] * 2).repeat(1, 4)
    operands = int8_codes(x), r8.preshuffle(int8_codes(w))
    assert kernels(*operands) == ["cpu.linear"]
    assert torch.equal(r8.linear(*operands).long(), x @ w.T)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_more_rows_than_one_cache_block(native, dtype):
    x, w = r8.quantize(torch.randn(401, 4100), dtype, (1, 64)), packed_weight(37, 4100, dtype=dtype)
    assert kernels(x, w) == ["cpu.linear"]
    assert_product(r8.linear(x, w), x, w)


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("m", [1, 7])
@pytest.mark.parametrize("float_dtype", [torch.bfloat16, F32], ids=str)
def test_every_weight_code_in_every_place_of_a_step(native, dtype, m, float_dtype):
    for place in range(4):
        codes = torch.zeros(256, 4, dtype=torch.uint8)
        codes[:, place] = torch.arange(256)
        w = r8.preshuffle(r8.from_codes(codes.view(dtype), 1.0, "tensor")).with_inputs(None)
        x = torch.tensor([[1, 2, 4, 8]] * m, dtype=float_dtype)
        assert kernels(x, w) == ["cpu.linear"]
        expected = exact_values(w)[:, place].float() * 2**place
        assert_equal(r8.linear(x, w, out_dtype=F32), expected.expand(m, -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_to_16_bits_as_torch_rounds_them(native, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (every[:-1].double() + every[1:].double()).div(2).float()
    extremes = torch.tensor([65519.9, 65520.0, 3.4e38])
    bias = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), extremes])
    for each in (bias, every):
        x, w = torch.zeros(1, 1), r8.preshuffle(int8_codes(torch.zeros(len(each), 1)))
        assert kernels(x, w, each, out_dtype=dtype) == ["cpu.quantize_linear"]
        assert_equal(r8.linear(x, w, each, out_dtype=dtype)[0], each.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1000, 576), (4, 33, 131), (5, 3, 1), (15, 70, 45), (200, 33, 261)]
)
def test_any_number_of_rows_times_a_plain_16_bit_weight(native, dtype, m, n, k):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), n))
    w = r8.preshuffle(weight)
    is_torchs = m > 4 and (native.isa, dtype) == ("avx512_bf16", torch.bfloat16)
    assert kernels(x, w, bias) == ["reference.linear" if is_torchs else "cpu.linear_16bit"]
    expected = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(
        r8.linear(x, w, bias, out_dtype=F32), expected.float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", ["int8", E4M3, E5M2], ids=str)
@pytest.mark.parametrize("block", ["row", (1, 32)], ids=str)
@pytest.mark.parametrize("rule", [None, r8.InputRule()], ids=["weight-only", "quantized"])
@pytest.mark.parametrize("m", [2, 20])
def test_a_huge_row_does_not_overflow_before_the_weights_scale(target, dtype, block, rule, m):
    if target.device != "cpu":
        pytest.skip("a GPU applies the scales in another order")
    w = r8.preshuffle(r8.quantize(torch.eye(64), dtype, block)).with_inputs(rule)
    x = torch.tensor([1e-25, 1e37]).repeat(m // 2)[:, None].expand(m, 64)
    bias = torch.full((64,), 1e-25)
    torch.testing.assert_close(r8.linear(x, w, bias), x + bias, rtol=1e-6, atol=0)


def test_the_fused_quantizers_run_natively(native):
    x = torch.randn(3, 200)
    wanted = Target.checked(x, FORMATS[torch.int8], (1, 64), None, None)
    norm, silu = norm_ops.plan(x, x, norm_ops.Norm(x[0], 0, 0), wanted), silu_ops.plan(x, x, wanted)
    assert (norm[0].kernel, norm[0].config) == ("cpu.add_rmsnorm_quantize", native)
    assert (silu[0].kernel, silu[0].config) == ("cpu.silu_mul_quantize", native)


def test_silu_is_precise_over_its_whole_range(native):
    gate = torch.linspace(-60, 100, 20001).view(-1, 1)
    q = r8.silu_mul_quantize(gate, torch.ones_like(gate), "int8")  # each value has its own scale
    expected = torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(exact_values(q), expected, rtol=5e-7, atol=0)


def test_gelu_is_precise_over_its_whole_range(native):
    x = torch.cat((torch.linspace(-12, 12, 20001), torch.tensor([-1e30, 1e30, torch.nan])))
    expected = (x.double() * torch.special.ndtr(x.double())).float()
    y, _ = gelu_quantize(x, Target.floats(F32))
    torch.testing.assert_close(y, expected, rtol=2e-7, atol=1e-7, equal_nan=True)


@needs_core
def test_a_weight_means_the_same_under_every_instruction_set():
    x, w = torch.randn(13, 300), packed_weight(70, 300, dtype="int8")
    for each in installed_cores().values():
        with use_core(each):
            assert same_bits(r8.preshuffle(w).packed, w.packed)
            assert_product(r8.linear(x, w), r8.quantize(x, "int8"), w)


@needs_core
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x: x[:2]),
        ("x", lambda x: x.half()),
        ("w", lambda w: w[:32]),
        ("w", lambda w: w.T),
        ("w_scale", lambda scale: None),
        ("w_scale", lambda scale: scale.to("meta")),
        ("bias", lambda bias: bias[1:]),
        ("out", lambda out: out.bfloat16()),
    ],
)
def test_a_wrong_buffer_never_reaches_the_core(name, spoil):
    x, w, bias = torch.randn(3, 20), packed_weight(40, 20), torch.randn(40)
    launch = linear_ops.plan(x, None, oriented(w), bias, F32, False).multiply.launch
    buffers = {"x": x, "x_scale": None, "x_zero_point": None, "w": w.packed, "w_scale": w.scale}
    buffers |= {"w_sums": None, "bias": bias, "out": torch.empty(3, 40)}
    buffers[name] = spoil(buffers[name])
    with pytest.raises(ValueError, match=f"^{name} must be"):
        launch(LinearOperands(**buffers))


@needs_core
@pytest.mark.parametrize("position", [-1, 256])
def test_a_position_outside_the_cache_is_refused(position):
    step = Attending(AttendCase(length=200), "cpu")
    step.sight.position.fill_(position)
    with pytest.raises(IndexError, match=f"position {position} lies outside its cache"):
        step.run()


@needs_core
@pytest.mark.parametrize("scheme", ["int8-group", "fp8"])
def test_results_depend_neither_on_the_thread_count_nor_on_other_callers(scheme, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    w, inputs = SCHEMES[scheme].pack(torch.randn(300, 500)), torch.randn(8, 30, 500)
    torch.set_num_threads(1)
    expected = [r8.linear(x, w) for x in inputs]
    torch.set_num_threads(3)
    with ThreadPoolExecutor(2) as pool:
        assert all(map(same_bits, pool.map(lambda x: r8.linear(x, w), inputs), expected))


@needs_core
def test_attention_does_not_depend_on_the_thread_count(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    step, results = Attending(AttendCase(batch=1, key_heads=1, length=900), "cpu"), []
    states = torch.randn(3, 1, 2, 300, 32)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append((step.run(), prompt_attention(*states, None, None, 0.2, None, True)))
    assert all(map(same_bits, *results))


@needs_core
def test_python_runs_during_a_product():
    x, w, ticks = torch.randn(1024, 2048), packed_weight(2048, 2048), []
    launch, out = linear_ops.plan(x, None, oriented(w), None, F32, False).multiply.launch, x.clone()
    operands = LinearOperands(x, None, None, w.packed, w.scale, None, None, out.fill_(torch.nan))
    values, worker = out.numpy(), threading.Thread(target=launch, args=[operands])
    worker.start()
    while worker.is_alive():
        ticks.append((values[0, 0] == values[0, 0], values[-1, -1] == values[-1, -1]))
        time.sleep(0)
    assert (True, False) in ticks  # the first result was written, and the last was not yet


@needs_core
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_runs_on_torchs_threads_and_as_many_as_torch_is_told():
    if not core.torchs_openmp():
        pytest.skip("this torch has no OpenMP")
    output = run_python(
        "-c",
        "import os, torch, riffle8 as r8\n"
        "count = lambda: len(os.listdir('/proc/self/task'))\n"
        "torch.set_num_threads(1)\n"
        "x = torch.ones(512, 512)\n"
        "w = r8.preshuffle(r8.quantize(x))\n"
        "for threads in (1, 3):\n"
        "    torch.set_num_threads(threads)\n"
        "    before = count(); r8.linear(x, w); print(count() - before)\n"
        "before = count(); x.exp(); print(count() - before)",
    ).stdout
    assert output.split() == ["0", "2", "0"]


@needs_core
def test_the_environment_caps_the_instruction_set(monkeypatch):
    def chosen(cap):
        monkeypatch.setenv("RIFFLE8_CPU_ISA", cap)
        return core._installed.__wrapped__().isa

    available = list(installed_cores())
    assert [chosen(name) for name in available] == available
    assert chosen("avx512") == chosen("") == available[-1]
    with pytest.raises(ValueError, match=r"RIFFLE8_CPU_ISA must be one of .*; got 'sse'"):
        chosen("sse")


@needs_core
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_features_are_detected_as_the_operating_system_reports_them():
    reported = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    reported |= {"dotprod"} if "asimddp" in reported else set()
    for feature in {name for each in build.INSTRUCTION_SETS for name in each.features}:
        assert core.active().library.riffle8_supports(feature.encode()) == (feature in reported)


@needs_core
def test_a_library_of_other_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(core, "source_digest", lambda: "0")
    assert core._installed.__wrapped__().startswith("was built from other sources")


def test_without_a_compiler_the_package_installs_and_info_says_so(tmp_path):
    pytest.importorskip("setuptools", "77")
    project, installed = tmp_path / "project", tmp_path / "installed"
    built = shutil.ignore_patterns("*.egg-info", "__pycache__", build.LIBRARY, build.FAILURE)
    shutil.copytree(ROOT / "src", project / "src", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    program = (
        "import os, sys, setuptools.build_meta as b; os.chdir(sys.argv[1]); b.build_wheel('.')"
    )
    run_python("-c", program, project, CXX="no-such-compiler")
    with zipfile.ZipFile(next(project.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    info = run_python("-m", "riffle8", "info", PYTHONPATH=str(installed)).stdout
    assert re.search(r"native core +was not built: no C\+\+ compiler was found \(no-such", info)


@pytest.mark.matrix
@needs_core
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizers' runtime")
def test_ragged_shapes_under_address_and_undefined_behaviour_sanitizers(tmp_path, request):
    compiler = (os.environ.get("CXX") or "c++").split()
    if shutil.which(compiler[0]) is None:
        pytest.skip("needs a compiler")
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's AddressSanitizer")
    instruction_sets = core_builds.runnable_sets()
    if not request.config.getoption("--emulate-isas"):
        instruction_sets = [each for each in instruction_sets if each.name in installed_cores()]
    flags = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    core_builds.build(tmp_path, instruction_sets, flags)
    output = run_python(
        "-m",
        "tests.support.ragged_shapes",
        tmp_path,
        *(each.name for each in instruction_sets),
        LD_PRELOAD=f"{runtime} libstdc++.so.6",  # or the runtime cannot intercept torch's throws
        ASAN_OPTIONS="detect_leaks=0",
    ).stdout
    assert output.splitlines() == [f"{each.name} {EVERY_KERNEL}" for each in instruction_sets]


@pytest.mark.matrix
@needs_core
@pytest.mark.skipif(sys.platform != "linux", reason="reads the library's imports with nm")
def test_a_clang_build_brings_no_openmp_of_its_own(tmp_path, monkeypatch):
    if shutil.which("clang++") is None:
        pytest.skip("needs clang++")
    monkeypatch.setenv("CXX", "clang++")
    build.compile_library(tmp_path / build.LIBRARY, ["-Wall", "-Werror"])
    imports = subprocess.check_output(["nm", "-Du", tmp_path / build.LIBRARY], text=True)
    assert "malloc" in imports
    assert not re.search("omp|kmp", imports, re.IGNORECASE)
    output = run_python("-m", "tests.support.ragged_shapes", tmp_path, *installed_cores()).stdout
    assert output.splitlines() == [f"{name} {EVERY_KERNEL}" for name in installed_cores()]


@pytest.mark.matrix
def test_arm_builds_find_their_features_and_are_clean_under_sanitizers(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    features = {each.name: set(each.features) for each in build.INSTRUCTION_SETS}
    with arm_core.emulated_cores(tmp_path, arm_core.SANITIZERS) as cores:
        cases = ragged_shapes.reference_cases()
        for isa, each in cores.items():
            assert each.server.features == features[isa]
            ragged_shapes.check_kernels(each, cases)
