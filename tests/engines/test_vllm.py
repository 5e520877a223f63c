"""What only vLLM has: its compiler with riffle8's pass, and its server."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from unittest import mock

import pytest
import torch

from tests.engines.environment import engine_environment
from tests.engines.host import EngineError
from tests.engines.models import WITHIN_NOISE
from tests.support.serving import free_port

COMPILED = {"enforce_eager": False}
AOT_CACHE = {"VLLM_USE_AOT_COMPILE": "1"}


def count_operators(engine):
    """How often each of riffle8's operators runs for a prompt."""

    def profile(driver):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            driver.continue_prompt(list(range(5, 25)), 1)
        found = {each.key: each.count for each in trace.key_averages()}
        return {name[16:]: n for name, n in found.items() if name.startswith("riffle8::engine_")}

    return engine.run(profile)


def count_compilations(engine):
    def counts(_):
        from vllm.compilation.counter import compilation_counter as counter

        return (
            counter.num_aot_compiles,
            counter.num_aot_artifacts_saved,
            counter.num_aot_artifacts_loaded,
        )

    return dict(zip(("made", "saved", "loaded"), engine.run(counts), strict=True))


def test_fusions_survive_the_compile_cache_and_a_reload(vllm, models):
    folder, other = (models.folder("llama", None, seed) for seed in (0, 1))
    # In each of two layers: two norms, a SiLU, and the attention's output.
    fused = {"rmsnorm_linear": 4, "silu_mul_linear": 2, "linear": 2}
    with vllm.start(folder, AOT_CACHE, **COMPILED) as engine:
        assert count_compilations(engine) == {"made": 1, "saved": 1, "loaded": 0}
        assert count_operators(engine) == fused
        assert models.error(engine, folder) < WITHIN_NOISE
        answer = engine.continue_prompt([5, 6, 7], 4)

    with vllm.start(folder, AOT_CACHE, **COMPILED) as engine:
        assert count_compilations(engine) == {"made": 0, "saved": 0, "loaded": 1}
        assert count_operators(engine) == fused
        assert engine.continue_prompt([5, 6, 7], 4) == answer
        engine.reload(other)
        assert models.error(engine, other) < WITHIN_NOISE


def test_the_compile_caches_key_holds_the_settings(vllm, models):
    def key(settings):
        with vllm.start(models.folder("llama"), settings=settings) as engine:
            return engine.run(lambda driver: driver.engine.llm_engine.vllm_config.compute_hash())

    assert key({"scheme": "fp8"}) != key({"scheme": "int8"})


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("modelopt-fp8", {}, {"rmsnorm_linear": 4, "silu_mul_linear": 2, "linear": 2}),
        ("llama", {"fuse": False}, {"linear": 8}),
    ],
)
def test_other_compiled_models(vllm, models, name, settings, expected):
    folder = models.folder(name)
    with vllm.start(folder, settings=settings, **COMPILED) as engine:
        assert count_operators(engine) == expected
        assert models.error(engine, folder) < WITHIN_NOISE


@pytest.mark.pretrained
def test_vllm_serve_answers_over_http(models, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", models.folder("smollm2")),
        *("--quantization", "riffle8", "--additional-config", '{"riffle8": {"scheme": "int8"}}'),
        *("--host", "127.0.0.1", "--port", port, "--enforce-eager", "--max-model-len", 128),
        *("--kv-cache-memory-bytes", 2**26),
    ]
    environment = engine_environment(tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    del environment["VLLM_ALLOW_INSECURE_SERIALIZATION"]
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        answer = ask_once_up(server, port, "What is the capital of France?")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text())
    assert "Paris" in answer
    assert "riffle8: runs linear layers in int8, with block='row'" in log.read_text()


def ask_once_up(server, port, question):
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 12, "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct, deadline = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        time.time() + 600,
    )
    while server.poll() is None and time.time() < deadline:
        try:
            with direct.open(request, timeout=600) as response:
                return json.load(response)["choices"][0]["message"]["content"]
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.5)
    raise RuntimeError("the server did not start")


def test_a_reload_takes_each_layer_as_soon_as_it_is_whole(vllm, models):
    """Otherwise vLLM would hold all of an update until its end."""
    folder = models.folder("moe", "fp8-block")

    def most_tensors_held(driver):
        from safetensors.torch import load_file
        from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

        held = []

        def tensors():
            for pair in sorted(load_file(next(folder.glob("*.safetensors"))).items()):
                yield pair
                held.append(sum(len(each.loaded_weights) for each in LAYERWISE_INFO.values()))

        driver.engine.collective_rpc(lambda worker: worker.reload_weights(tensors()))
        return max(held), held[-1]

    with vllm.start(folder) as engine:
        assert engine.run(most_tensors_held) == (4 * 3 * 2 - 1, 0)  # a layer's experts, but one


def test_what_vllm_says_of_its_experts(vllm, models):
    def choices(model):
        from riffle8.compat import vllm_internals as internals

        layer = next(each for each in model.modules() if isinstance(each, internals.RoutedExperts))
        found = [internals.experts_obstacle(layer, ["silu"]), internals.experts_obstacle(layer, [])]
        for owner, name in ((layer, "swiglu_limit"), (layer.moe_config, "has_bias")):
            with mock.patch.object(owner, name, True):
                found.append(internals.experts_obstacle(layer, ["silu"]))
        return found

    with vllm.start(models.folder("moe")) as engine:
        assert engine.on_ranks(choices)[0] == [
            None,
            "their activation is silu",
            "their activation is clamped or scaled",
            "they have biases",
        ]


def test_a_checkpoints_targets_follow_a_models_renaming(vllm):
    def targets(_):
        from vllm.model_executor.models.utils import WeightsMapper

        from riffle8.integrations.engines.vllm import Riffle8Config

        group = {"targets": ["Linear", "model.visual.fc"], "weights": {"type": "float"}}
        stored = {"quant_method": "compressed-tensors", "config_groups": {"only": group}}
        config = Riffle8Config.from_config(stored)
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"model.visual.": "visual."}))
        return config._stored["config_groups"]["only"]["targets"]

    with vllm.process() as remote:
        assert remote.run(targets) == ["Linear", "model.visual.fc", "visual.fc"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"sheme": "fp8"}}, "riffle8 has no setting 'sheme'"),
        ({"cpu_offload_gb": 1}, "riffle8's weights cannot be offloaded"),
    ],
)
def test_bad_options_are_refused(vllm, models, options, message):
    with pytest.raises(EngineError, match=message), vllm.start(models.folder("llama"), **options):
        pass
