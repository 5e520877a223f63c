"""The programs in examples/, and the README's first one, run as a user would run them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

import riffle8 as r8
from tests.support.checkpoint_files import packed_layers, write_chat_model
from tests.support.flux import write_pipeline
from tests.support.serving import served

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def example(monkeypatch, capsys):
    from riffle8.integrations.transformers import _claims_8_bit

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    yield run
    _claims_8_bit.clear()  # an example may have called r8.enable()


@pytest.fixture
def folder(tmp_path):
    write_chat_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.pretrained
def test_the_readmes_first_program(capsys):
    program, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0],
        {},
    )
    exec(program, names)
    assert re.match(r"A riffle is \w+ \w+", capsys.readouterr().out)
    assert len(packed_layers(names["model"])) == 210
    assert names["model"].get_memory_footprint() == pytest.approx(164e6, rel=0.01)  # 269e6 in bf16


@pytest.mark.pretrained
@pytest.mark.matrix
def test_generate(example):
    assert "Paris" in example("generate.py")


@pytest.mark.pretrained
@pytest.mark.matrix
def test_client(example):
    with served(SMOL, "--cache-tokens", 4096) as port:
        assert "Paris" in example("client.py", SMOL, "--port", port)


@pytest.mark.pretrained
@pytest.mark.matrix
def test_embeddings(example, tmp_path):
    assert example("embeddings.py", tmp_path).startswith("A riffle is")


def test_images(example, tmp_path):
    write_pipeline(tmp_path / "flux")
    example("images.py", tmp_path / "image.png", "--model", tmp_path / "flux", "--size", 16)
    with Image.open(tmp_path / "image.png") as image:
        assert (image.size, len(image.getcolors()) > 1) == ((16, 16), True)


def test_finetune(example, folder, tmp_path):
    text = " ".join(f"w{each}" for each in range(20, 40))
    out = example("finetune.py", tmp_path / "merged", "--model", folder, "--text", text)
    before, trained, merged = (float(line.split()[-1]) for line in out.splitlines())
    assert trained < before - 1
    assert merged == pytest.approx(trained, abs=0.2 * (before - trained))


def test_publish(example, folder, tmp_path):
    assert "the same logits" in example("publish.py", tmp_path / "out", "--model", folder)
    assert len(packed_layers(r8.load(tmp_path / "out"))) == 14
