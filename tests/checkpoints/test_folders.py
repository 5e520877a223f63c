"""What saving does to the folder that it writes, and what it takes from the source's."""

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
import stat
from unittest import mock

import pytest
import safetensors.torch
import transformers

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from tests.support import tiny_model
from tests.support.checkpoint_files import assert_same_model, write_tokenizer
from tests.support.command_line import assert_refused

SENTENCE_FILES = {
    "modules.json": json.dumps([{"path": each} for each in ("", "1_Pooling", "2_Dense")]),
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "a projection",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def small_model(scheme="fp8"):
    return r8.quantize_model(tiny_model(num_hidden_layers=1), scheme, fuse=False)


@pytest.fixture
def source(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "source")
    write_tokenizer(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("added", [{}, {"new": 211}])
def test_old_tokenizer_files_hold_until_a_tokenizer_is_saved_over_them(tmp_path, source, added):
    special = {"pad_token": "w3", "eos_token": {"content": "w4", "lstrip": True}}
    old = {"special_tokens_map.json": json.dumps(special), "added_tokens.json": json.dumps(added)}
    write(source, old)
    r8.load(source, fuse=False).save_pretrained(target := tmp_path / "out")
    tokenizer, original = map(transformers.AutoTokenizer.from_pretrained, (target, source))
    assert tokenizer.special_tokens_map == original.special_tokens_map
    assert tokenizer.added_tokens_decoder == original.added_tokens_decoder
    assert (tokenizer.pad_token, tokenizer.eos_token) == ("w3", "w4")

    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(target)
    assert transformers.AutoTokenizer.from_pretrained(target).pad_token == "w4"
    assert (target / "added_tokens.json").exists() == bool(added)


def test_only_the_old_checkpoints_files_go(tmp_path, source):
    target = tmp_path / "out"
    convert(str(source), target, shard_bytes=20_000)
    mine = (
        "model-original.safetensors",
        "mine.model",
        "chat_template.bak",
        ".git/HEAD",
        "a/b.json",
    )
    write(target, dict.fromkeys((*mine, "README.md"), "mine") | {"added_tokens.json": "{}"})
    write(source, {"README.md": "theirs"})
    target.chmod(0o710)
    with pytest.warns(UserWarning, match="stayed") as caught:
        convert(str(source), target, overwrite=True)
    assert [str(each.message).split()[0] for each in caught] == ["README.md", mine[0]]
    assert {(target / name).read_text() for name in (*mine, "README.md")} == {"mine"}
    assert set(contents(target)) == {*contents(source), *mine, ".git", "a"}
    assert stat.S_IMODE(target.stat().st_mode) == 0o710
    assert_same_model(r8.load(target), r8.load(source, "fp8"))


def test_weights_that_the_index_does_not_list_stay(tmp_path):
    model = small_model()
    r8.save(model, tmp_path, shard_bytes=60_000)
    write(tmp_path, {"model.safetensors": "mine"})
    with pytest.raises(FileExistsError, match="is in the way"):
        r8.save(model, tmp_path, overwrite=True)
    with pytest.warns(UserWarning, match="transformers would read it in place"):
        r8.save(model, tmp_path, overwrite=True, shard_bytes=100_000)
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_file_with_the_name_of_a_new_shard_is_not_replaced(tmp_path):
    model = small_model()
    r8.save(model, tmp_path / "out")
    write(tmp_path / "out", {"model-00001-of-00002.safetensors": "mine"})
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is in the way"):
        r8.save(model, tmp_path / "out", overwrite=True, shard_bytes=100_000)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"port": 80}'},
        {"config.json": '{"model_type": "xgboost"}'},
        {"config.json": "port: 80", "model.safetensors": "mine"},
    ],
)
def test_an_applications_folder_is_refused(tmp_path, files):
    write(tmp_path / "app", files)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="no checkpoint"):
        r8.save(small_model(), tmp_path / "app", overwrite=True)
    assert contents(tmp_path) == before


def test_the_source_is_never_replaced(tmp_path, source, monkeypatch):
    (tmp_path / "alias").symlink_to(source)
    (tmp_path / "links").mkdir()
    for file in source.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    before = contents(source)
    for name in (source, tmp_path / "alias", tmp_path / "links", source / ".." / "source"):
        assert_refused("the source itself", "convert", name, source, "--overwrite")
    monkeypatch.chdir(tmp_path)
    theirs = r8.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source))
    models = r8.load("source"), r8.load("links"), theirs
    monkeypatch.chdir(tmp_path / "links")
    for model in models:
        with pytest.raises(ValueError, match="the source itself"):
            r8.save(model, source, overwrite=True)
    assert contents(source) == before


def test_the_source_is_known_after_it_or_the_working_folder_moves(tmp_path, source, monkeypatch):
    before = contents(source)
    monkeypatch.chdir(tmp_path)
    theirs = r8.quantize_model(transformers.AutoModelForCausalLM.from_pretrained("source"), "fp8")
    models = r8.load("source"), theirs
    monkeypatch.chdir(tmp_path.parent)
    r8.save(theirs, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == before.keys()
    copy, moved = shutil.copytree(source, tmp_path / "copy"), source.rename(tmp_path / "moved")
    for model in models:
        with pytest.raises(ValueError, match="the source itself"):
            r8.save(model, moved, overwrite=True)
    assert contents(moved) == before
    with pytest.warns(UserWarning, match="other files .* are not written"):
        r8.save(theirs, copy, overwrite=True)


def test_a_source_in_a_subfolder_is_not_replaced(tmp_path, source):
    before = contents(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="source")
    with pytest.raises(ValueError, match="may be the source itself"):
        r8.save(r8.quantize_model(model), source, overwrite=True)
    assert contents(source) == before


def test_a_checkpoint_with_a_damaged_index_is_refused_before_the_work(tmp_path):
    model, steps = small_model(), []
    r8.save(model, tmp_path, shard_bytes=60_000)
    write(tmp_path, {"model.safetensors.index.json": "{"})
    with pytest.raises(FileExistsError, match="which files are its own"):
        r8.save(model, tmp_path, overwrite=True, progress=lambda *step: steps.append(step))
    assert not steps


def test_a_source_that_borrows_only_its_configuration_is_not_replaced(tmp_path, source):
    tuned = shutil.copytree(source, tmp_path / "tuned")
    (tuned / "config.json").unlink()
    (tuned / "config.json").symlink_to(source / "config.json")
    assert_refused("the source itself", "convert", tuned, source, "--overwrite")


def test_the_source_may_lie_in_the_target_or_around_it(tmp_path, source):
    before = contents(source)
    convert(str(source), tmp_path / "out")
    inner = shutil.copytree(source, tmp_path / "out" / "original")
    convert(str(inner), tmp_path / "out", overwrite=True)
    assert contents(inner) == before
    for overwrite in (False, True):
        convert(str(source), source / "fp8", overwrite=overwrite)
        assert contents(source / "fp8").keys() == before.keys()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("how", ["convert", "save"])
def test_all_that_belongs_to_the_model_comes_along(tmp_path, source, how):
    others = ("README.md", "LICENSE", "custom.py", "sparse_linear.pt", "assets/logo.png")
    others += ("speech_tokenizer/model.safetensors",)
    write(source, SENTENCE_FILES | dict.fromkeys(others, "kept"))
    expected = contents(source)
    copies = ("pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "optimizer.pt")
    write(source, dict.fromkeys((*copies, "checkpoint-5/model.safetensors", ".git/HEAD"), "left"))
    if how == "convert":
        convert(str(source), tmp_path / "out")
    else:
        r8.save(r8.load(source, "fp8"), tmp_path / "out")
    found = contents(tmp_path / "out")
    assert found.keys() == expected.keys()
    assert all(found[name] == expected[name] for name in (*SENTENCE_FILES, *others))


@pytest.mark.parametrize("file", ["head.safetensors", "model-mtp.safetensors", "vae/model.pt"])
def test_unknown_weights_beside_the_checkpoint_are_named_and_left(tmp_path, source, file):
    expected = contents(source).keys()
    write(source, {file: "mine"})
    with pytest.warns(UserWarning, match=f"^{file.split('/')[0]} in .* is not copied"):
        convert(str(source), tmp_path / "out")
    assert contents(tmp_path / "out").keys() == expected


OPERATIONS = [
    *((os, name) for name in ("mkdir", "rename", "unlink", "rmdir", "chmod", "fsync")),
    (io, "open"),
    (shutil, "copyfile"),
    (safetensors.torch, "save_file"),
]


@contextlib.contextmanager
def interrupted(moment, error):
    """Raises `error` at the given one of the moments before and after each file operation."""
    moments = itertools.count()

    def watched(operation):
        def run(*args, **kwargs):
            if next(moments) == moment:
                raise error
            result = operation(*args, **kwargs)
            if next(moments) == moment:
                getattr(result, "close", int)()
                raise error
            return result

        return run

    with contextlib.ExitStack() as stack:
        for owner, name in OPERATIONS:
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield


@pytest.mark.parametrize("replaces", [False, True])
def test_an_interrupt_at_any_file_operation_leaves_the_old_folder_or_the_new(
    tmp_path, source, replaces
):
    start, place = tmp_path / "start", tmp_path / "place"
    start.mkdir()
    if replaces:
        r8.save(small_model("int8"), start / "out", shard_bytes=60_000)
        write(start / "out", {"notes.txt": "mine", "logs/run.txt": "mine"})
    write(source, {"1_Pooling/config.json": "{}"})
    model, before, outcomes = r8.load(source, "fp8", fuse=False), contents(start), []
    for moment in itertools.count():
        shutil.rmtree(place, ignore_errors=True)
        shutil.copytree(start, place)
        with contextlib.suppress(KeyboardInterrupt), interrupted(moment, KeyboardInterrupt):
            r8.save(model, place / "out", overwrite=True, shard_bytes=100_000)
            break
        outcomes.append(contents(place))
    after = contents(place)
    assert_same_model(r8.load(place / "out", fuse=False), model)
    assert [index for index, each in enumerate(outcomes) if each not in (before, after)] == []
    assert len(outcomes) > 40
    assert (outcomes[0], outcomes[-1]) == (before, after)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_waits_until_the_files_have_changed_places(tmp_path, monkeypatch, number):
    model, rename, seen = small_model(), os.rename, []
    r8.save(small_model("int8"), tmp_path / "out", shard_bytes=60_000)

    def signalled(origin, destination):
        rename(origin, destination)
        if ".replaced-" in str(destination):
            signal.raise_signal(number)

    monkeypatch.setattr(os, "rename", signalled)
    # What the handler sees is what a process that ended there would leave.
    previous = signal.signal(number, lambda *_: seen.append(contents(tmp_path)))
    try:
        r8.save(model, tmp_path / "out", overwrite=True)
    finally:
        signal.signal(number, previous)
    assert seen
    assert all(each == contents(tmp_path) for each in seen)
    assert_same_model(r8.load(tmp_path / "out", fuse=False), model)


def test_someones_file_in_a_modules_folder_stays(tmp_path, source):
    write(source, {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"})
    convert(str(source), tmp_path / "out")
    write(tmp_path / "out", {"1_Pooling/notes.txt": "mine", "adapter_config.json": "{}"})
    write(source, {"1_Pooling/config.json": '{"new": 1}'})
    with pytest.warns(UserWarning, match="adapter_config.json stayed .* put that adapter"):
        convert(str(source), tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/1_Pooling/notes.txt").read_text() == "mine"
    assert (tmp_path / "out/1_Pooling/config.json").read_text() == '{"new": 1}'


def test_a_source_whose_relative_name_leads_nowhere_is_not_replaced(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.name)
    monkeypatch.chdir(source.parent.parent)
    with pytest.raises(ValueError, match="is the source itself"):
        r8.save(r8.quantize_model(model), source, overwrite=True)


def test_code_comes_along_whatever_its_name_and_other_weights_are_named(tmp_path, source):
    texts = dict.fromkeys(["optimizer.py", "scheduler.py", "consolidated_report.md"], "text")
    write(source, texts | {"vad.onnx": "", "pytorch_model_head.bin": "", "pytorch_model.bin": ""})
    write(source.parent, {"beside.txt": "not the model's"})
    (source / "up").symlink_to(source.parent)
    with pytest.warns(UserWarning, match=r"^pytorch_model_head\.bin(,| and) vad\.onnx in"):
        convert(str(source), tmp_path / "out")
    names = {each.name for each in (tmp_path / "out").rglob("*")}
    assert names >= texts.keys()
    assert names.isdisjoint({"beside.txt", "vad.onnx"})
