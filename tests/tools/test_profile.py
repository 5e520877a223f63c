import itertools
import json
import sys

import pytest
import torch

import riffle8 as r8
from riffle8.tools.profile import Selection, Workload, precompile
from riffle8.tools.profile.candidates import find_candidates
from riffle8.tools.profile.operands import Bench
from riffle8.tools.profile.verify import Verifier
from riffle8.tools.timing import GraphBatch, time_in_turns
from tests.support import E4M3, E5M2, kernels, packed_weight
from tests.support.command_line import assert_refused, run, run_json
from tests.support.planted_kernels import Planted, beside, fixed_times, plant

SMALL = "profile --m 5 --n 72 --k 288 --rounds 1 --device cpu"  # a later --device overrides
BF16 = torch.bfloat16


def only_problem(*arguments, status=0):
    (problem,) = run_json(*arguments, status=status)["problems"]
    return problem


def planted_row(problem):
    return next(each for each in problem["kernels"] if each["name"].endswith(".planted"))


@pytest.mark.parametrize(
    ("options", "description"),
    [
        ("", "in blocks of (1, 288), w float8_e4m3"),
        ("--x-dtype e5m2 --block tensor --x-block tensor --out-dtype fp16", "x float8_e5m2"),
        (
            "--dtype float8_e4m3fnuz --layout mfma16 --out-dtype fp32",
            "fnuz in blocks of (1, 288) (mf",
        ),
        ("--block 128x128 --bias", "in blocks of (1, 128), w"),
        ("--block column --x-block column", "in blocks of (72, 1)"),
        ("--x-dtype bf16 --fast-accum", "to bfloat16"),
        ("--weight-only --x-dtype fp16 --bias", "x float16, w"),
        ("--dtype int8 --x-dtype bf16 --x-block 1x64", "x int8 in blocks of (1, 64)"),
        ("--dtype int8 --zero-point --out-dtype fp32 --layout plain", "(plain layout)"),
        ("--dtype int8 --x-dtype fp32 --static --zero-point", "x int8 in blocks of (5, 288)"),
        ("--dtype int8 --rotation 64", "x int8 in blocks of (1, 288)"),
        ("--out-dtype fp8 --amax", "linear M=5"),
        ("--dtype int8 --out-dtype int8 --bias", "linear M=5"),
    ],
)
def test_every_kernel_passes_on_every_variant(device, options, description):
    problem = only_problem(SMALL, options, f"--device {device} --kernel * --defaults")
    assert description in problem["problem"]
    assert {each["status"] for each in problem["kernels"]} == {"ok"}
    assert "reference.linear" in [each["name"] for each in problem["kernels"]]
    assert problem["peers"][0]["status"] == "ok"


@pytest.mark.parametrize(
    ("options", "weight", "rule"),
    [
        ("", {}, r8.InputRule()),
        ("--block 32x128", {"block": (32, 128)}, r8.InputRule()),
        ("--weight-only", {}, None),
        ("--static", {}, r8.InputRule(scale=0.1)),
        ("--dtype int8 --rotation 64", {"dtype": "int8", "rotation": 64}, r8.InputRule()),
        ("--dtype int8 --x-block 1x64", {"dtype": "int8"}, r8.InputRule((1, 64))),
        ("--dtype int8 --zero-point", {"dtype": "int8"}, r8.InputRule(symmetric=False)),
    ],
)
def test_the_problem_and_the_untuned_choice_are_those_of_linear(device, options, weight, rule):
    problem = only_problem(
        SMALL, options, f"--x-dtype bf16 --device {device} --defaults --no-peers"
    )
    x = torch.randn(5, 288, dtype=BF16, device=device)
    w = packed_weight(72, 288, device, **weight).with_inputs(rule)
    assert problem["problem"] in r8.explain(x, w)
    assert problem["untuned"]["name"] == kernels(x, w)[-1]


def skips_the_last_element(reference, operands):
    last = operands.out[-1, -1:].clone()
    reference(operands)
    operands.out[-1, -1:] = last


def takes_the_neighbours_scale(reference, operands):
    reference(operands._replace(w_scale=operands.w_scale.roll(1, -1)))


def is_off_by_a_little(reference, operands):
    """Far less than the rule of `compare` sees, and less than one step of bfloat16."""
    reference(operands._replace(w_scale=operands.w_scale * 1.003))


def ignores_the_zero_point(reference, operands):
    reference(operands._replace(x_zero_point=None))


def ignores_the_bias(reference, operands):
    reference(operands._replace(bias=None))


def writes_past_the_end(reference, operands):
    reference(operands)
    beside(operands.out, operands.out.numel()).zero_()


def writes_before_the_start(reference, operands):
    reference(operands)
    beside(operands.out, -1).zero_()


def writes_a_whole_tile(reference, operands):
    reference(operands)
    beside(operands.out, 127 * operands.out.shape[1]).fill_(torch.nan)


def raises(reference, operands):
    raise IndexError("no such tile")


@pytest.mark.parametrize(
    ("fault", "options", "reason"),
    [
        (lambda reference, operands: operands.out.zero_(), "", "elements are wrong, first at"),
        (skips_the_last_element, "", "1 of 360 elements are wrong, first at [4, 71]: nan"),
        (takes_the_neighbours_scale, "--block 128x128", "elements are wrong"),
        (is_off_by_a_little, "", "its relative RMS error is"),
        (ignores_the_zero_point, "--dtype int8 --zero-point", "elements are wrong"),
        (ignores_the_bias, "--bias", "elements are wrong"),
        (writes_past_the_end, "", "wrote out of bounds: 2 bytes after the output"),
        (writes_before_the_start, "", "wrote out of bounds: 2 bytes before the output"),
        (writes_a_whole_tile, "", "wrote out of bounds: 2 bytes after the output"),
        (raises, "", "raised IndexError: no such tile"),
    ],
)
def test_a_faulty_kernel_is_reported_never_wins_and_fails_the_command(
    device, fault, options, reason
):
    arguments = (SMALL, options, f"--device {device} --defaults --no-peers")
    with plant(Planted(fault), device), fixed_times(lambda name, _: 1 if "planted" in name else 9):
        problem = only_problem(*arguments, status=1)
        status, out, err = run(*arguments)
    row = planted_row(problem)
    assert (row["status"], row["microseconds"]) == ("wrong", None)
    assert reason in row["reason"]
    assert "planted" not in problem["best"]["name"]
    assert [each for each in problem["kernels"] if each["status"] != "ok"] == [row]
    assert status == 1
    assert f"WRONG  {row['name']} rows=1: {row['reason']}" in out
    assert f"{row['name']} with Tile(rows=1) is wrong at M=5 N=72 K=288" in err


def test_a_kernel_whose_bits_vary_is_wrong(device):
    calls = itertools.count()

    def varies(reference, operands):
        reference(operands)
        operands.out.view(torch.int32)[0, :1] ^= min(next(calls), 1)

    with plant(Planted(varies), device):
        problem = only_problem(SMALL, f"--out-dtype fp32 --device {device} --defaults", status=1)
    assert "gave other bits when it ran again" in planted_row(problem)["reason"]


def test_short_accumulators_pass_only_with_fast_accum():
    def keeps_14_bits(reference, operands):
        total = torch.zeros(operands.out.shape)
        for term in (operands.x.float()[:, None] * operands.w.float()).unbind(-1):
            quantum = torch.ldexp(torch.ones(()), total.frexp().exponent - 14)
            total += (term / quantum).trunc() * quantum
        operands.out.copy_(total * operands.x_scale * operands.w_scale.T)

    arguments = "profile --m 2 --shape 8x4096 --layout plain --rounds 1 --no-peers --device cpu"
    with plant(Planted(keeps_14_bits)):
        assert "first at [1, 7]" in planted_row(only_problem(arguments, status=1))["reason"]
        assert planted_row(only_problem(arguments, "--fast-accum"))["status"] == "ok"


def forgets_the_amax(reference, operands):
    reference(operands._replace(amax=None))


def is_one_code_off(reference, operands):
    reference(operands)
    operands.out.view(torch.uint8).bitwise_xor_(1)


def rounds_ties_otherwise(reference, operands):
    reference(operands._replace(out_scale=operands.out_scale * 1.0003))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (forgets_the_amax, "its amax is 0"),
        (is_one_code_off, "are wrong"),
        (rounds_ties_otherwise, None),
    ],
)
def test_an_8_bit_output_and_its_amax_are_verified(device, fault, reason):
    """Only a GPU's kernels are given this problem, but it can be posed on any device."""
    workload = Workload(64, 72, 96, E4M3, E5M2, out_dtype=E4M3, amax=True, layout="plain")
    inputs, product = workload.problems(r8.capabilities("sm_90"))
    bench = Bench(inputs, product, False, torch.device(device))
    verifier = Verifier(bench)
    launch = Planted(fault).prepare(product, None, device)
    found = verifier.check_first_run(lambda: launch(verifier.with_outputs(bench.operands)))
    assert found is None if reason is None else reason in found


def test_the_figures_and_the_ranking():
    times = {1: 8.0, 2: 2.0, 3: 4.0}
    with (
        plant(Planted(tiles=lambda m: [1, 2, 3]), first=True),
        fixed_times(lambda name, config: times[config.rows] if "planted" in name else 16.0),
    ):
        report, text = run_json(SMALL), run(SMALL)[1]
    (problem,), roofline = report["problems"], report["roofline"]
    best, moved = problem["best"], 5 * 288 + 72 * 288 + 4 * (5 + 72) + 2 * 5 * 72
    assert [each["config"] for each in problem["kernels"][:3]] == [{"rows": r} for r in (2, 3, 1)]
    assert (best["config"], problem["untuned"]["config"]) == ({"rows": 2}, {"rows": 1})
    assert problem["untuned_over_best"] == 4.0
    assert best["tflops"] == pytest.approx(2 * 5 * 72 * 288 / 2e6)
    assert best["gb_per_second"] == pytest.approx(moved / 2e3)
    ideal = max(best["tflops"] / roofline["tflops_16_bit"], moved / 2e3 / roofline["gb_per_second"])
    assert best["roofline_share"] == pytest.approx(ideal)
    assert "4.00  cpu.planted rows=1 (untuned)" in text
    assert "8.00  bf16" in text
    assert "declined  cpu.linear_int_mm: takes symmetric INT8" in text


def test_a_kernel_that_cannot_be_built_is_listed_and_gives_way():
    kernel = Planted()
    kernel.prepare = lambda *arguments: 1 / 0
    with plant(kernel, first=True):
        problem = only_problem(SMALL, "--no-peers")
    assert planted_row(problem)["status"] == "unbuilt"
    assert planted_row(problem)["reason"] == "ZeroDivisionError: division by zero"
    assert problem["untuned"]["status"] == "ok"


def test_a_peer_that_refuses_is_listed(device, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("not this shape\nbecause")

    monkeypatch.setattr("riffle8.tools.profile.peers.scaled_mm", refuse)
    peers = only_problem(SMALL, f"--block 128x128 --defaults --device {device}")["peers"]
    assert [(each["name"], each["reason"]) for each in peers] == [
        ("bf16", None),
        *(
            (f"_scaled_mm, {s}", "not this shape")
            for s in ("row scales", "one scale", "block scales")
        ),
    ]


@pytest.mark.gpu
@pytest.mark.skipif(r8.capabilities().arch != "sm_90", reason="needs an sm_90 GPU")
@pytest.mark.parametrize("options", ["--block 128x128", "--dtype int8", "--x-dtype bf16 --m 1"])
def test_every_peer_and_configuration_runs_on_hopper(options):
    for problem in run_json("profile --m 64 --shape 1024x1024 --rounds 1", options)["problems"]:
        assert {each["status"] for each in (*problem["kernels"], *problem["peers"])} == {"ok"}
        assert 0 < problem["best"]["roofline_share"] < 1


def test_weights_rotate_while_a_kernel_is_timed():
    seen = set()

    def notes_its_weight(reference, operands):
        seen.add(operands.w.data_ptr())
        reference(operands)

    with plant(Planted(notes_its_weight)) as kernel:
        only_problem(SMALL, "--no-peers --rounds 3 --kernel *.planted")
    assert len(seen) >= 6
    assert len(seen) == len(kernel.launched)


@pytest.mark.gpu
def test_a_graph_keeps_the_tensors_that_it_writes():
    def make_batch():
        scratch = torch.zeros(1000, device="cuda")
        return GraphBatch(lambda index: scratch.add_(1), calls=3)

    batch = make_batch()
    bystander = torch.zeros(1000, device="cuda")  # would get the same memory
    assert batch.seconds() > 0
    assert not bystander.any()


def test_contenders_take_turns_and_a_hopeless_one_drops_out():
    order = []

    class Batch:
        calls = 10

        def __init__(self, length):
            self.length = length

        def seconds(self):
            order.append(self.length)
            return self.length

    times = time_in_turns({each: Batch(each) for each in (0.5, 1.0, 8.0)}, rounds=2)
    assert order == [0.5, 1.0, 8.0, 0.5, 1.0]
    assert times == {0.5: [5e4, 5e4], 1.0: [1e5, 1e5], 8.0: [8e5]}


@pytest.mark.parametrize("rows", ["3", "1,3 --m 20"])
def test_a_sweep_with_its_file_and_chart(tmp_path, rows):
    pytest.importorskip("matplotlib")
    chart, kept = tmp_path / "chart.svg", tmp_path / "kept.json"
    sweep = f"profile --m {rows} --n 32 --k 64 --shape 48x32 --dtype int8 --rounds 1 --device cpu"
    status, out, _ = run(sweep, "--plot", chart, "--output", kept)
    sizes = [(each["m"], each["n"], each["k"]) for each in json.loads(kept.read_text())["problems"]]
    counts = [3] if rows == "3" else [1, 3, 20]
    assert status == 0
    assert sizes == [(m, *shape) for shape in ((32, 64), (48, 32)) for m in counts]
    assert [tuple(map(int, line.split()[:3])) for line in out.splitlines()[-len(sizes) :]] == sizes
    for text in ("N = 48, K = 32", "roofline", "untuned", "_int_mm"):
        assert text in chart.read_text()


def test_programs_compiled_by_other_processes_are_found_in_the_cache(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile, "_spare_cores", lambda: 2)
    monkeypatch.setattr(precompile, "_FEWEST_PROGRAMS", 2)
    hardware = r8.capabilities("sm_89")
    fields = [
        find_candidates(Workload(m, 64, 128, E4M3, BF16), hardware, Selection(defaults_only=True))
        for m in (1, 2)
    ]
    candidates = [each for field in fields for each in (field.quantizer, *field.candidates)]
    with precompile.Precompiler(fields, hardware) as compiler:
        assert [compiler.wait_for(each) for each in candidates] == [None] * len(candidates)
    binaries = sorted(tmp_path.glob("*/*.cubin"))
    programs = {each.kernel.program(each.problem, each.config) for each in candidates}
    assert len(binaries) == len(programs) < len(candidates)
    for program in programs:
        program.compile(hardware)
    assert sorted(tmp_path.glob("*/*.cubin")) == binaries


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile --n 8 --k 8", "--m"),
        ("profile --m 8 --n 8", "--n and --k together"),
        (f"{SMALL} --m 0", "--m takes positive numbers"),
        (f"{SMALL} --shape 12", "--shape takes N and K"),
        (f"{SMALL} --dtype fp4", "--dtype takes fp8"),
        (f"{SMALL} --dtype bf16", "the weight must have an 8-bit dtype"),
        (f"{SMALL} --x-dtype int8", "FP8 and INT8 cannot be multiplied"),
        (f"{SMALL} --block 0x128", "--block takes tensor, row, column"),
        (f"{SMALL} --zero-point", "a zero point needs an INT8 weight"),
        (f"{SMALL} --rotation 32", "rotation must be 64 or None"),
        (f"{SMALL} --rotation 64 --x-dtype fp8", "a rotation needs x in floats"),
        (f"{SMALL} --weight-only --static", "a weight-only product takes floats"),
        (f"{SMALL} --static --x-block 1x32", "a static scale is for all of x"),
        (f"{SMALL} --layout tiled", "unknown layout 'tiled'"),
        (f"{SMALL} --kernel nothing", "no kernel matches 'nothing'"),
        (f"{SMALL} --device meta", "not for the device meta"),
        (f"{SMALL} --output no/such/file.json", "there is no folder no/such"),
        (f"{SMALL} --plot a.png --no-peers", "--plot cannot go with --no-peers"),
        ("profile --m 1 --shape 9999999x9999999", "needs about"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(arguments, message):
    assert_refused(message, arguments)


def test_a_chart_without_matplotlib_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert_refused("a chart needs matplotlib", SMALL, "--plot a.png")
