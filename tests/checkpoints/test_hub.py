"""Checkpoints on the hub, which a transport in this process stands in for."""

import hashlib
import importlib
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from tests.support import tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    assert_same_tensors,
    edit_config,
    packed_layers,
    write_tokenizer,
)

NAME, COMMIT = "someone/tiny", "ab" * 20


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`failures` holds the status and headers to answer, by a part of the address."""
    hub = SimpleNamespace(folder=tmp_path / "repository", failures={}, is_mirror=False)
    hub.branches, hub.token = {}, None  # other commits' folders; what a request must bear
    model = tiny_model(num_hidden_layers=1)
    model.generation_config.eos_token_id = [7, 8]
    model.save_pretrained(hub.folder)
    write_tokenizer(hub.folder)
    http = importlib.import_module(type(huggingface_hub.get_session()).__module__.split(".")[0])

    def answer(request):
        path = request.url.path
        for part, (status, headers) in hub.failures.items():
            if part in path:
                return http.Response(status, headers=headers)
        if path.startswith("/api/") and "/tree/" not in path:
            return http.Response(404)
        if hub.token and request.headers.get("authorization") != f"Bearer {hub.token}":
            return http.Response(401, headers={"X-Error-Message": "Invalid credentials"})
        commits = {COMMIT: hub.folder} | {
            hashlib.sha1(name.encode()).hexdigest(): each for name, each in hub.branches.items()
        }
        revision = path.split("/")[6 if path.startswith("/api/") else 4]
        named = COMMIT if revision == "main" else hashlib.sha1(revision.encode()).hexdigest()
        if (commit := revision if revision in commits else named) not in commits:
            return http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = commits[commit]
        if "/tree/" in path:
            files = (each for each in folder.rglob("*") if each.is_file())
            names = (str(each.relative_to(folder)) for each in files)
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return http.Response(200, json=entries)
        file, headers = folder / path.split("/", 5)[-1], {"X-Repo-Commit": commit}
        if not file.is_file():
            reason = {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
            return http.Response(404, headers=reason)
        body = file.read_bytes()
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        return http.Response(
            200, headers=headers, content=b"" if request.method == "HEAD" else body
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(answer)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    "file", ["generation_config.json", "hf_quant_config.json", "index.json", "model.safetensors"]
)
def test_a_failure_is_not_an_absent_file(hub, file):
    hub.failures[file] = 503, {}
    with pytest.raises(r8.CheckpointError, match=f"{file}.* cannot be fetched: .*503"):
        r8.load(NAME)
    hub.failures.clear()
    assert r8.load(NAME).generation_config.eos_token_id == [7, 8]


def test_what_was_loaded_once_loads_while_the_hub_is_down(hub):
    (hub.folder / "generation_config.json").unlink()
    r8.load(NAME)
    hub.failures["/"] = 503, {}
    assert r8.load(NAME).generation_config.eos_token_id is None


def test_a_mirrors_bare_404_is_an_absent_file(hub, tmp_path):
    hub.is_mirror = True
    assert r8.load(NAME).generation_config.eos_token_id == [7, 8]
    convert(NAME, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").is_file()


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaModel"])
def test_what_transformers_cached_loads_while_the_hub_is_down(hub, kind):
    original = getattr(transformers, kind).from_pretrained(hub.folder)
    original.save_pretrained(hub.folder)
    type(original).from_pretrained(NAME)
    hub.failures["/"] = 503, {}
    assert_same_tensors(r8.load(NAME, "fp8", device="cpu"), r8.quantize_model(original, "fp8"))


def test_cached_codes_still_get_their_description(hub):
    shutil.copytree(FIXTURES / "modelopt-fp8", hub.folder, dirs_exist_ok=True)
    edit_config(hub.folder, quantization_config=None)
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    assert len(packed_layers(r8.load(NAME))) == 14


def test_offline_mode_says_what_the_cache_does_not_know(hub, monkeypatch):
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match=r"generation_config\.json .* is not in the cache"):
        r8.load(NAME)


def test_a_gated_repository_gives_the_hubs_reason(hub):
    reason = "Access to model someone/tiny is restricted. Please log in."
    hub.failures["/"] = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason}
    with pytest.raises(r8.CheckpointError, match=reason):
        r8.load(NAME)


def test_the_other_files_come_along_or_their_failure_is_told(hub, tmp_path):
    (hub.folder / "1_Pooling").mkdir()
    (hub.folder / "1_Pooling" / "config.json").write_text("{}")
    hub.failures["tokenizer.json"] = 503, {}
    with pytest.raises(r8.CheckpointError, match=r"tokenizer\.json .* cannot be fetched"):
        convert(NAME, tmp_path / "out")
    with pytest.warns(UserWarning, match=r"are not written: tokenizer\.json"):
        r8.save(r8.load(NAME), tmp_path / "saved")
    hub.failures.clear()
    convert(NAME, tmp_path / "out")
    assert all((tmp_path / "out" / each).exists() for each in ("tokenizer.json", "1_Pooling"))


def test_the_cached_source_is_never_replaced(hub, tmp_path):
    model = r8.load(NAME)
    [snapshot] = (tmp_path / "cache").glob("*/snapshots/*")
    with pytest.raises(ValueError, match="the source itself"):
        convert(NAME, snapshot, overwrite=True)
    with pytest.raises(ValueError, match="the source itself"):
        r8.save(model, snapshot, overwrite=True)


@pytest.fixture
def branch(hub, tmp_path):
    """The branch "v2" holds a model of two layers, in the subfolder "inner"."""
    hub.branches["v2"] = tmp_path / "v2"
    tiny_model().save_pretrained(tmp_path / "v2" / "inner", max_shard_size="100KB")
    write_tokenizer(tmp_path / "v2" / "inner")
    (tmp_path / "v2" / "inner" / "notes.txt").write_text("v2")
    return tmp_path / "v2" / "inner"


def test_revision_subfolder_and_cache_dir(hub, branch, tmp_path):
    options = {"revision": "v2", "subfolder": "inner", "cache_dir": tmp_path / "elsewhere"}
    with pytest.raises(r8.CheckpointError, match="neither a folder nor"):
        r8.load(NAME, local_files_only=True, **options)
    model = r8.load(NAME, "fp8", **options)
    assert_same_tensors(model, r8.load(branch, "fp8"))
    assert (model.name_or_path, (tmp_path / "cache").exists()) == (NAME, False)
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "notes.txt").read_text() == "v2"
    hub.failures["/"] = 503, {}
    assert_same_tensors(r8.load(NAME, "fp8", local_files_only=True, **options), model)
    hub.failures.clear()
    with pytest.raises(r8.CheckpointError, match="Revision Not Found"):
        r8.load(NAME, revision="v3")


def test_a_token_is_sent_but_not_kept(hub):
    hub.token = "open-sesame"
    with pytest.raises(r8.CheckpointError, match="401"):
        r8.load(NAME, token=False)
    assert b"open-sesame" not in pickle.dumps(r8.load(NAME, token="open-sesame"))


def test_the_commands_take_a_revision(hub, branch, riffle8, tmp_path):
    hub.branches["v2"] = branch
    assert "14 layers" in riffle8("convert", NAME, tmp_path / "out", "--revision", "v2")[1]
    assert riffle8("inspect", NAME, "--revision", "v2")[1] == riffle8("inspect", branch)[1]
    options = ("--max-new-tokens", 3, "--prompt", "w9")
    answers = [
        riffle8("generate", *each, *options)[1].splitlines()[0]
        for each in ((NAME, "--revision", "v2"), (branch,), (NAME,))
    ]
    assert answers[0] == answers[1] != answers[2]
    for command in ("eval", "tune", "chat", "serve"):
        assert "Revision Not Found" in riffle8(command, NAME, "--revision", "v3")[2]


def test_push_to_hub_uploads_what_save_writes(hub, tmp_path, monkeypatch):
    uploaded = {}

    def create_commit(self, repo_id, operations, **options):
        uploaded.update({x.path_in_repo: Path(x.path_or_fileobj).read_bytes() for x in operations})

    made = SimpleNamespace(repo_id="someone/tiny-fp8")
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *args, **options: made)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", create_commit)
    model = r8.load(NAME, "fp8")
    r8.save(model, tmp_path / "saved")
    saved = {each.name: each.read_bytes() for each in (tmp_path / "saved").iterdir()}
    model.push_to_hub(made.repo_id)
    assert uploaded.pop("README.md")
    assert uploaded == saved
    uploaded.clear()
    model.save_pretrained(tmp_path / "tiny-fp8", push_to_hub=True)
    assert saved.items() <= uploaded.items()
