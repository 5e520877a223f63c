"""Checkpoints on the hub, which a transport in this process stands in for."""

import hashlib
import importlib
import shutil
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
        if "/tree/" in path:
            files = (each for each in hub.folder.rglob("*") if each.is_file())
            names = (str(each.relative_to(hub.folder)) for each in files)
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return http.Response(200, json=entries)
        file, headers = hub.folder / path.split("/", 5)[-1], {"X-Repo-Commit": COMMIT}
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
