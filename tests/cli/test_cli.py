import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import riffle8 as r8
from riffle8.checkpoints.files import StoredTensor
from riffle8.checkpoints.shards import ShardWriter
from tests.support import tiny_model
from tests.support.checkpoint_files import FIXTURES, edit_config, packed_layers, write_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    write_tokenizer(path)
    tiny_model().save_pretrained(path)
    return str(path)


def test_generate_streams_the_text_and_reports_speed_and_memory(riffle8, folder):
    arguments = ("generate", folder, "--prompt", "w9 w10", "--max-new-tokens", "6", "--compare")
    status, out, err = riffle8(*arguments, "--scheme", "fp8")
    report = json.loads(riffle8(*arguments, "--scheme", "fp8", "--json")[1])
    text, _, ours, theirs = out.splitlines()
    assert (status, text.strip()) == (0, report["text"])
    assert "Loading" in err
    assert ours.startswith("fp8: 6 tokens at ")
    assert theirs.startswith("float32: 6 tokens at ")
    assert (report["prompt_tokens"], report["new_tokens"]) == (4, 6)  # two are the template's
    assert report["tokens_per_second"] > 0
    assert report["weight_bytes"] < report["baseline"]["weight_bytes"]


def test_the_answer_ends_with_the_context(riffle8, folder):
    _, out, _ = riffle8("generate", folder, "--prompt", "w9 " * 597, "--json")
    assert json.loads(out)["new_tokens"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scheme", "fp4"), "unknown scheme 'fp4'"),
        (("--cache", "fp8"), "cache must be 'int8' or None, got 'fp8'"),
        (("--device", "abacus"), "device 'abacus' cannot be used"),
        (("--prompt", "w9 " * 700), "702 tokens, but the model's context is 600"),
        (("--max-new-tokens", "0"), "--max-new-tokens"),
        (("--colour",), "--colour"),
    ],
)
def test_a_mistake_gets_one_line_before_any_loading(riffle8, folder, arguments, message):
    status, out, err = riffle8("generate", folder, *arguments)
    assert status != 0
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_an_unknown_model_gets_one_line(riffle8, tmp_path):
    status, _, err = riffle8("generate", str(tmp_path / "absent"))
    assert (status, len(err.splitlines())) == (1, 1)


def test_info_says_why_a_backend_is_unavailable(riffle8):
    cpu = json.loads(riffle8("info", "--json")[1])["devices"][-1]
    assert (cpu["arch"], cpu["fp8"], cpu["backends"]["reference"]) == ("cpu", None, None)
    assert "unavailable: needs an sm_90 GPU" in riffle8("info")[1]


def test_it_runs_from_the_source_folder(folder):
    command = [
        sys.executable,
        "-m",
        "riffle8",
        "generate",
        folder,
        "--max-new-tokens",
        "2",
        "--json",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output = subprocess.check_output(
        command, cwd=Path(__file__).parents[2] / "src", env=environment
    )
    assert json.loads(output)["new_tokens"] == 2


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(f"w{number * 7 % 211}" for number in range(700)))
    return path


def test_convert_writes_fp8_that_the_other_commands_take(riffle8, folder, tmp_path):
    target = tmp_path / "out"
    status, out, err = riffle8("convert", folder, target, "--skip", "*.0.mlp", "--shard-size", 0.05)
    assert (status, out.split(", ")[0]) == (0, f"{target}: 11 layers in 8 bits")
    assert "Converting" in err
    report = json.loads(riffle8("inspect", target, "--json")[1])
    [scheme] = report["schemes"]
    assert (scheme["codes"], scheme["inputs"]) == ("float8_e4m3fn", "dynamic, per token")
    assert report["parameters"] == tiny_model().num_parameters()
    assert report["files"] == len(list(target.glob("*.safetensors"))) > 1
    status, out, err = riffle8("generate", target, "--max-new-tokens", 2)
    assert (status, "note" in err) == (0, False)
    assert "compressed-tensors checkpoint: 2 tokens" in out

    assert "--overwrite" in riffle8("convert", folder, target)[2]
    status, _, err = riffle8("convert", folder, target, "--overwrite", "--scheme", "fp8-block")
    assert status == 0
    assert "riffle8: note: other readers refuse blocks" in err


def test_convert_calibrates_on_a_text(riffle8, folder, tmp_path, text):
    options = ("--scheme", "int8-static", "--calibration", text, "--json")
    report = json.loads(riffle8("convert", folder, tmp_path / "out", *options)[1])
    assert [each["inputs"] for each in report["schemes"]] == ["static, per tensor"]
    assert all(
        each.weight.inputs.scale for each in packed_layers(r8.load(tmp_path / "out")).values()
    )
    assert (tmp_path / "out" / "tokenizer.json").is_file()
    assert "already 8-bit" in riffle8("convert", tmp_path / "out", tmp_path / "again", *options)[2]


def test_a_terminated_conversion_leaves_nothing(riffle8, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardWriter, "finish", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert riffle8("convert", folder, tmp_path / "out", "--shard-size", 0.05)[0] == 143
    assert not list(tmp_path.iterdir())


def test_inspect_reads_headers_alone(riffle8, folder, monkeypatch):
    monkeypatch.delattr(StoredTensor, "mapped")
    out = riffle8("inspect", FIXTURES / "ct-int8-asym-static")[1]
    assert "compressed-tensors" in out
    assert "294,912 parameters in 14 layers; scales per row; inputs static, per tensor, asym" in out
    assert "not quantized" in riffle8("inspect", folder)[1]


@pytest.mark.parametrize("terminal", [False, True])
def test_paths_and_configurations_are_shown_as_text(
    riffle8, folder, tmp_path, monkeypatch, terminal
):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "400")
    source = shutil.copytree(folder, tmp_path / "a[" / "b] :smile:  \x1b]0;x\a")
    edit_config(source, architectures=["Llama\x1b]0;x\a\x9b"])
    outputs = [
        riffle8("convert", source, source / "out"),
        riffle8("inspect", source),
        riffle8("inspect", source / "config.json"),
    ]
    assert [status for status, _, _ in outputs] == [0, 0, 1]
    shown = r"a[/b] :smile:  \x1b]0;x\x07"
    assert all(shown in text for text in (*outputs[0][1:], outputs[2][2]))
    assert r"Llama\x1b]0;x\x07\x9b" in outputs[1][1]
    assert not any("\a" in out + err for _, out, err in outputs)


def test_eval_of_a_checkpoint_needs_the_original_for_the_whole_loss(riffle8, folder, tmp_path):
    def report(*arguments):
        return json.loads(riffle8("eval", *arguments, "--worst", 0, "--json")[1])

    riffle8("convert", folder, tmp_path, "--scheme", "fp8-weight-only")
    whole = report(tmp_path, "--reference", folder)
    assert whole["tokens"] > 1000  # of the built-in text
    assert whole["kl_divergence"] == report(folder, "--scheme", "fp8-weight-only")["kl_divergence"]
    assert "name the original with --reference" in riffle8("eval", tmp_path, "--worst", 0)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("convert", "out", "--scheme", "fp8-static"), "pass --calibration"),
        (("convert", "out", "--calibration", "absent.txt"), "absent.txt"),
        (("convert", "out", "--scheme", "int8-weight-only", "--calibration", "a"), "takes no"),
        (("convert", "."), "working folder"),
        (("eval", "--text", "absent.txt"), "absent.txt"),
        (("eval", "--scheme", "fp4"), "unknown scheme"),
    ],
)
def test_a_mistake_writes_nothing(riffle8, folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = riffle8(arguments[0], folder, *arguments[1:])
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
