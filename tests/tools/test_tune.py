import json
import multiprocessing
import shutil
import warnings
from dataclasses import replace

import pytest
import torch

import riffle8 as r8
from riffle8.convert.scheme import SCHEMES
from riffle8.ops import choice, linear_plan, tuning
from riffle8.ops.definition import forget_plans
from riffle8.problem import QuantizeLinearProblem
from riffle8.tools.model_shapes import model_projections
from riffle8.tools.profile import Workload
from tests.support import E4M3, assert_product, kernels, packed_weight, tiny_model
from tests.support.checkpoint_files import FIXTURES
from tests.support.command_line import assert_refused, run, run_json
from tests.support.planted_kernels import Planted, Tile, fixed_times, plant

CPU = torch.device("cpu")
TUNE = (
    "tune --shape 40x96 --m 16 --scheme fp8 --rounds 1 --device cpu"  # a later --device overrides
)


def start_afresh():
    """As a new process would."""
    tuning._load.cache_clear()
    forget_plans()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RIFFLE8_CACHE_DIR", str(tmp_path / "cache"))
    start_afresh()
    yield tmp_path / "cache"
    start_afresh()


def codes(m, device="cpu", block="row"):
    return r8.quantize(torch.randn(m, 96, device=device).bfloat16(), block=block)


def tile_2_wins(name, config):
    return 1.0 if config == Tile(2) else 2.0


@pytest.fixture
def tuned():
    """A kernel that comes last, and whose second configuration has won at M = 16."""
    with plant(Planted(tiles=lambda m: [1, 2] if m != 11 else [1])) as kernel:
        with fixed_times(tile_2_wins):
            run_json(TUNE)
        yield kernel


def test_the_winner_serves_its_range_of_m_and_shows_in_explain(device):
    w = packed_weight(40, 96, device)
    with plant(Planted(tiles=lambda m: [1, 2]), device) as kernel:
        with fixed_times(tile_2_wins):
            problem = run_json(TUNE, f"--device {device}")["problems"][0]
        assert (problem["kept"]["config"], problem["serves_m"]) == ({"rows": 2}, [9, 16])
        start_afresh()
        for m in (9, 13, 16):
            x, kernel.launched = codes(m, device), []
            assert f"{kernel.name} with Tile(rows=2) (tuned for M = 9 to 16)" in r8.explain(x, w)
            assert_product(r8.linear(x, w), x, w)
            assert kernel.launched == [Tile(2)]
        for m in (8, 17):
            assert "tuned" not in r8.explain(codes(m, device), w)


def test_an_entry_serves_no_other_problem(tuned):
    x, w = codes(16), packed_weight(40, 96)
    assert kernels(x, w) == ["cpu.planted"]
    for other in (
        kernels(x, packed_weight(41, 96)),
        kernels(x, packed_weight(40, 96, block="tensor")),
        kernels(x, packed_weight(40, 96, layout="mfma16")),
        kernels(codes(16, block="tensor"), w),
        kernels(x, w, torch.ones(40)),
        kernels(x, w, fast_accum=True),
        kernels(x, w, out_dtype=torch.float16),
    ):
        assert other != ["cpu.planted"]


def test_one_scale_for_all_rows_is_the_same_problem_over_the_range():
    w = packed_weight(40, 96).with_inputs(r8.InputRule(scale=0.1))
    with plant(Planted(tiles=lambda m: [1, 2])), fixed_times(tile_2_wins):
        run_json(TUNE, "--scheme fp8-static")
        assert kernels(torch.ones(10, 96).bfloat16(), w)[-1] == "cpu.planted"


def test_only_a_configuration_that_the_kernel_lists_is_selected(tuned):
    text = r8.explain(codes(11), packed_weight(40, 96))
    assert "runs cpu.planted" not in text
    assert "not the tuned Tile(rows=2): it is not offered for this M" in text


def test_a_winner_that_declines_or_does_not_build_gives_way(tuned):
    w = packed_weight(40, 96)
    tuned.declines = lambda problem: "takes even M" if problem.m % 2 else None
    assert kernels(codes(15), w) != ["cpu.planted"]
    tuned.prepare = lambda *arguments: 1 / 0
    with pytest.warns(UserWarning, match="could not build cpu.planted"):
        assert kernels(codes(14), w) != ["cpu.planted"]


def test_use_backend_overrules_the_cache(tuned):
    with r8.use_backend("reference"):
        assert kernels(codes(16), packed_weight(40, 96)) == ["reference.linear"]


def test_a_lead_within_the_noise_keeps_the_untuned_choice():
    x, w = codes(16), packed_weight(40, 96)
    untuned = kernels(x, w)
    with plant(Planted()), fixed_times(lambda name, _: 0.99 if "planted" in name else 1.0):
        problem = run_json(TUNE)["problems"][0]
        assert (problem["best"]["name"], [problem["kept"]["name"]]) == ("cpu.planted", untuned)
        assert kernels(x, w) == untuned


def test_a_wrong_kernel_is_never_kept_and_fails_the_command():
    wrong = Planted(lambda reference, operands: operands.out.zero_(), lambda m: [2])
    with plant(wrong, first=True), fixed_times(tile_2_wins):
        status, _, err = run(TUNE)
        x, w = codes(16), packed_weight(40, 96)
        assert_product(r8.linear(x, w), x, w)
    assert status == 1
    assert "cpu.planted with Tile(rows=2) is wrong at M=16 N=40 K=96" in err


@pytest.mark.core
def test_tuning_decides_whether_quantizing_is_fused():
    x, w = torch.randn(16, 96).bfloat16(), packed_weight(40, 96)
    assert kernels(x, w) == ["cpu.quantize_linear"]
    with fixed_times(lambda name, _: 1.0 if name == "cpu.linear" else 2.0):
        run_json(TUNE)
    start_afresh()
    assert kernels(x, w) == ["cpu.quantize", "cpu.linear"]
    assert "not a fused kernel: tuning found two steps faster for M = 9 to 16" in r8.explain(x, w)
    assert_product(r8.linear(x, w), r8.quantize(x), w)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "entr',
        b"\xff\xfe\x00",
        b"[]",
        b"[" * 100_000,
        b'{"format": 2, "entries": {}}',
        b'{"format": 1, "entries": []}',
        b'{"format": 1, "entries": {"a": {"kernel": "b"}}}',
        b'{"format": 1, "entries": {"a": {"kernel": [], "config": 3}}}',
    ],
    ids=lambda content: str(content[:40]),
)
def test_a_damaged_cache_is_ignored_with_one_warning_and_tuned_anew(tuned, content):
    tuning.cache_file(CPU).write_bytes(content)
    x, w = codes(16), packed_weight(40, 96)
    with pytest.warns(UserWarning, match="ignores the tuning cache .* damaged") as caught:
        names = kernels(x, w) + kernels(codes(9), w)
    assert len(caught) == 1
    assert "cpu.planted" not in names
    with fixed_times(tile_2_wins):
        run_json(TUNE)
    start_afresh()
    assert kernels(x, w) == ["cpu.planted"]


@pytest.mark.parametrize("version", ["_kernels_digest", "_compiler"])
def test_a_stale_cache_is_ignored_with_a_warning_and_kept_for_its_version(tuned, version):
    x, w = codes(16), packed_weight(40, 96)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, version, lambda *device: "newer")
        with pytest.warns(UserWarning, match="another compiler or other kernels"):
            assert kernels(x, w) != ["cpu.planted"]
        run_json(TUNE)
    start_afresh()
    assert kernels(x, w) == ["cpu.planted"]


def test_the_kernels_version_follows_their_source(tmp_path, monkeypatch):
    source = tmp_path / "hopper" / "linear.py"
    source.parent.mkdir()
    monkeypatch.setattr(tuning.backends, "__file__", str(tmp_path / "__init__.py"))
    digests = set()
    for text in ("TILE = 64", "TILE = 128"):
        source.write_text(text)
        digests.add(tuning._kernels_digest.__wrapped__())
    assert len(digests) == 2


def test_another_devices_cache_is_neither_used_nor_stale(tuned, monkeypatch):
    monkeypatch.setattr(tuning, "device_name", lambda device: "Another Processor")
    with warnings.catch_warnings(action="error"):
        assert kernels(codes(16), packed_weight(40, 96)) != ["cpu.planted"]


def test_clear_removes_every_version(tuned):
    path = tuning.cache_file(CPU)
    older = shutil.copy(path, path.with_name("torch-1-kernels-0.json"))
    assert set(run_json("tune --clear --device cpu")["removed"]) == {str(path), str(older)}
    with warnings.catch_warnings(action="error"):
        assert kernels(codes(16), packed_weight(40, 96)) != ["cpu.planted"]


def test_a_call_writes_nothing_and_looks_up_only_once(cache, monkeypatch):
    x, w = codes(16), packed_weight(40, 96)
    r8.linear(x, w)
    monkeypatch.setattr(tuning, "look_up", pytest.fail)
    r8.linear(x, w)
    assert not cache.exists()


def test_where_the_cache_lies(monkeypatch, tmp_path):
    monkeypatch.delenv("RIFFLE8_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tuning.cache_file(CPU).is_relative_to(tmp_path / "xdg" / "riffle8")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tuning.cache_file(CPU).is_relative_to(tmp_path / ".cache" / "riffle8")


def product(n):
    return Workload(1, n, 64, E4M3, E4M3).problems(r8.capabilities("cpu"))[1]


def store_many(first):
    for n in range(first, first + 25):
        tuning.store({product(n): tuning.Entry("cpu.linear", str(n))}, CPU)


def test_processes_that_write_at_once_lose_nothing_and_show_no_partial_file():
    store_many(1)
    path, context = tuning.cache_file(CPU), multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    writers = [context.Process(target=store_after, args=(barrier, first)) for first in (26, 51)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert len(json.loads(path.read_bytes())["entries"]) >= 25
        writers[0].join(0.002)
        writers[1].join(0.002)
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert [tuning.look_up(product(n), CPU).config for n in range(1, 76)] == list(
        map(str, range(1, 76))
    )


def store_after(barrier, first):
    barrier.wait(timeout=300)
    store_many(first)


def test_a_write_that_fails_leaves_the_old_entries(monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    tuning.store({product(1): tuning.Entry("cpu.linear", None)}, CPU)
    before = tuning.cache_file(CPU).read_bytes()
    monkeypatch.setattr(tuning.os, "fsync", fail)
    status, _, err = run(TUNE)
    assert (status, err) == (1, "riffle8: No space left on device\n")
    assert tuning.cache_file(CPU).read_bytes() == before


def products_run(model, monkeypatch):
    """What was chosen for each 8-bit product of one forward pass over 4 tokens."""
    found = []

    def noting(problem, *arguments):
        chosen = choice.choose(problem, *arguments)
        if isinstance(problem, QuantizeLinearProblem) or getattr(problem, "w_block", None):
            found.append(chosen)
        return chosen

    start_afresh()
    monkeypatch.setattr(linear_plan, "choose", noting)
    with torch.no_grad():
        model(torch.tensor([[3, 4, 5, 6]], device=model.device))
    return found


@pytest.mark.parametrize(
    ("where", "family", "scheme", "fuse"),
    [
        pytest.param("cuda", "llama", "auto", True, marks=pytest.mark.gpu),
        ("cpu", "llama", "auto", True),
        ("cpu", "llama", "fp8-block", True),
        ("cpu", "llama", "int8", False),
        ("cpu", "llama", "int8-rotated", True),
        ("cpu", "qwen2", "fp8-weight-only", True),
        ("cpu", "gpt2", "fp8", True),
    ],
)
def test_a_configuration_is_enough_to_tune_all_that_the_model_runs(
    tmp_path, monkeypatch, where, family, scheme, fuse
):
    model = tiny_model(family, torch.bfloat16).to(where)
    model.config.save_pretrained(tmp_path)
    options = f"--m 4 --rounds 1 --scheme {scheme} --device {where}" + " --no-fuse" * (not fuse)
    with fixed_times(lambda name, config: 1.0):
        report = run_json("tune", tmp_path, options)
    chosen = products_run(r8.quantize_model(model, scheme, fuse=fuse), monkeypatch)
    assert {each.tuned_for for each in chosen} == {"M = 3 to 4"}
    products = [getattr(each.problem, "linear", each.problem) for each in chosen]
    assert {(each.n, each.k) for each in products} == {
        (each["n"], each["k"]) for each in report["problems"]
    }


@pytest.mark.parametrize("name", ["ct-int8-asym-static", "modelopt-fp8", "quark-fp8-ptpc"])
def test_an_8_bit_checkpoint_is_tuned_in_its_own_scheme(monkeypatch, name):
    with fixed_times(lambda name, config: 1.0):
        run_json("tune", FIXTURES / name, "--m 4 --device cpu")
    chosen = products_run(r8.load(FIXTURES / name, device="cpu"), monkeypatch)
    assert {each.tuned_for for each in chosen} == {"M = 3 to 4"}


@pytest.mark.parametrize(
    ("shards", "shapes"),
    [
        (1, [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]),
        (8, [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]),
        (16, [(768, 8192), (8192, 512), (3584, 8192), (8192, 1792)]),  # key heads are repeated
    ],
)
def test_the_shapes_of_llama_3_70b(tmp_path, shards, shapes):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 2}
    LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    found = model_projections(str(tmp_path), SCHEMES["fp8"], CPU, shards=shards)
    assert [(each.n, each.k) for each in found] == shapes
    with_head = model_projections(str(tmp_path), replace(SCHEMES["fp8"], head=True), CPU)
    assert (with_head[-1].n, with_head[-1].k) == (32000, 8192)


def test_the_table_has_a_line_for_each_range_of_m():
    status, out, _ = run("tune --shape 8x32 --m 1,5,7 --scheme fp8-weight-only --device cpu")
    assert status == 0
    assert [line.split()[:3] for line in out.splitlines()[1:3]] == [
        ["1", "8", "32"],
        ["5-8", "8", "32"],
    ]
    assert out.endswith(f"winners kept: 2, in {tuning.cache_file(CPU)}\n")
    assert f"tuned products  2, in {tuning.cache_file(CPU)}\n" in run("info")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune", "name a MODEL"),
        (f"{TUNE} --clear", "--clear only removes"),
        (f"{TUNE} --tensor-parallel 2", "--tensor-parallel splits a MODEL"),
        (f"{TUNE} --dtype int8", "--dtype takes bf16, fp16 or fp32"),
        (f"{TUNE} --scheme fp4", "unknown scheme 'fp4'"),
        (f"{TUNE} --device meta", "not for the device meta"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_cache(cache, arguments, message):
    assert_refused(message, arguments)
    assert not cache.exists()


def test_a_model_that_cannot_be_split_is_refused(tmp_path):
    tiny_model("gpt2").config.save_pretrained(tmp_path)
    assert_refused("no tensor-parallel plan", "tune", tmp_path, "--tensor-parallel 2")
    tiny_model().config.save_pretrained(tmp_path)
    assert_refused("4 attention heads", "tune", tmp_path, "--tensor-parallel 3")
