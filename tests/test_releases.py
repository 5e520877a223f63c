"""What was written against a release, or stored by one, keeps working.

The files in `fixtures/` were made by the commit in their name. Never rewrite one: a new release
adds its own.
"""

import copy
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import riffle8 as r8
from riffle8.cli import app

FIXTURES = Path(__file__).parent / "fixtures"
SURFACES = sorted(FIXTURES.glob("public_api_*.json"))
PICKLES = sorted(FIXTURES.glob("pickles/*.pt"))


def parameters(function):
    """Each one's name, kind and default, as a surface's file has them."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def options(command):
    return {
        flag: [each.required, each.multiple, getattr(each, "is_flag", False), repr(each.default)]
        for each in command.params
        for flag in (*each.opts, *each.secondary_opts)
    }


def named(path):
    found = r8
    for part in path.split("."):
        found = getattr(found, part)
    return found


@pytest.fixture(params=SURFACES, ids=lambda file: file.stem)
def surface(request):
    return json.loads(request.param.read_text())


def test_every_released_call_is_still_taken(surface):
    assert set(surface["names"]) <= set(r8.__all__)
    for path, released in surface["signatures"].items():
        now = parameters(named(path))
        positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, path
        assert [each for each in released if each not in now] == [], path
        added = [each for each in now if each not in released]
        assert all(default is not None or "VAR" in kind for _, kind, default in added), path


def test_every_released_member_is_still_there(surface):
    x = torch.ones(2, 2)
    objects = {
        "PackedTensor": r8.quantize(x),
        "compare": r8.compare(x, x),
        "capabilities": r8.capabilities(),
    }
    for name, members in surface["members"].items():
        assert [each for each in members if not hasattr(objects[name], each)] == []


def test_every_released_flag_is_still_taken(surface):
    commands = typer.main.get_command(app).commands
    for name, released in surface["commands"].items():
        now = options(commands[name])
        if name == "generate":  # its default is the best scheme of the day
            now["--scheme"][3] = released["--scheme"][3]
        assert {flag: now.get(flag) for flag in released} == released, name
        assert not any(now[flag][0] for flag in now.keys() - released.keys()), name


@pytest.mark.parametrize("file", PICKLES, ids=lambda file: file.stem)
def test_a_released_pickle_of_a_whole_model_runs(file, tmp_path):
    stored = torch.load(file, weights_only=False)
    model, tokens = stored["model"], stored["tokens"]
    assert stored["scheme"] == r8.Scheme("int8", (32, 32), head=True)
    torch.save(model, tmp_path / "again.pt")
    for each in (
        model,
        copy.deepcopy(model),
        torch.load(tmp_path / "again.pt", weights_only=False),
    ):
        with torch.no_grad():
            torch.testing.assert_close(each(tokens).logits, stored["logits"], atol=0.02, rtol=0)
        assert r8.generate(each, tokens, max_new_tokens=3).shape == (2, 12)
        assert ("q, k and v are one product" in r8.explain(each)) == ("conv1d" not in file.stem)


def test_a_released_pickle_opens_before_riffle8_is_imported():
    file = FIXTURES / "pickles" / "moe_0ada9c2.pt"
    program = f"import torch; torch.load({str(file)!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(r8.__file__).parents[1])
