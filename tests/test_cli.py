import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from riffle8.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(211)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w5 {{ messages[0].content }}{% if add_generation_prompt %} w6{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(path)
    tiny_model().save_pretrained(path)
    return str(path)


@pytest.fixture
def riffle8(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["riffle8", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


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
        command, cwd=Path(__file__).parents[1] / "src", env=environment
    )
    assert json.loads(output)["new_tokens"] == 2
