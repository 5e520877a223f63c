"""Each engine's own Python interface, behind the few calls that the tests make of both."""

import functools
import itertools
import json
import os
import pickle
import tempfile
from pathlib import Path

import cloudpickle
import torch
from safetensors.torch import load_file

MOST_TOKENS = 128


class Vllm:
    @staticmethod
    def import_engine():
        if torch.cuda.device_count():  # an import might start CUDA, which a fork would break
            return
        import vllm.entrypoints.llm
        import vllm.plugins
        import vllm.v1.worker.cpu_worker

        vllm.plugins.load_general_plugins()
        vllm.model_executor.layers.quantization.get_quantization_config("fp8")

    def __init__(
        self, model, *, settings=None, ranks=1, spreads_experts=False, dummy=False, **options
    ):
        from vllm import LLM

        usual = {
            "quantization": "riffle8",
            "additional_config": {} if settings is None else {"riffle8": settings},
            "tensor_parallel_size": ranks,
            "enable_expert_parallel": spreads_experts,
            "load_format": "dummy" if dummy else "auto",
            "enforce_eager": True,
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": MOST_TOKENS,
            "max_num_batched_tokens": MOST_TOKENS,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 2**26,
        }
        self.engine = LLM(str(model), **usual | options)

    def continue_prompt(self, prompt, count):
        """The greedy tokens after it, and the log-probability of each token but the first."""
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, prompt_logprobs=0
        )
        sampling.detokenize = False
        (result,) = self.engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        tokens, tables = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        pairs = zip(prompt[1:] + tokens, [*result.prompt_logprobs[1:], *tables], strict=True)
        return tokens, [table[token].logprob for token, table in pairs]

    def on_ranks(self, function):
        """What `function(model)` gives in each worker."""
        answers = self.engine.apply_model(functools.partial(_call, cloudpickle.dumps(function)))
        return [pickle.loads(each) for each in answers]

    def reload(self, folder):
        self.engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})

    def send(self, folder, part=""):
        """An update from memory, as a trainer makes it, of the tensors whose names hold `part`."""
        tensors = _tensors(folder, part)
        self.engine.collective_rpc(lambda worker: worker.reload_weights(iter(tensors)))


class Sglang:
    @staticmethod
    def import_engine():
        from tests.engines.stand_ins import sglang_cpu

        sglang_cpu.install()
        import sglang.srt.entrypoints.engine
        import sglang.srt.models.registry  # noqa: F401  (it imports every model)
        from sglang.srt.managers import scheduler
        from sglang.srt.managers.scheduler_components import weight_updater

        # SGLang has no call that runs a function in its workers, so this adds one.
        scheduler.RPC_METHODS = (*scheduler.RPC_METHODS, "run_on_model")
        weight_updater.SchedulerWeightUpdaterManager.run_on_model = _run_on_model

    def __init__(
        self, model, *, settings=None, ranks=1, spreads_experts=False, dummy=False, **options
    ):
        import sglang

        cores = itertools.islice(itertools.cycle(os.sched_getaffinity(0)), ranks)
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, cores))
        overrides = {} if settings is None else {"riffle8": settings}
        usual = {
            "quantization": "riffle8",
            "json_model_override_args": json.dumps(overrides),
            "tp_size": ranks,
            "ep_size": ranks if spreads_experts else 1,
            "load_format": "dummy" if dummy else "auto",
            "device": "cpu",
            "host": "127.0.0.1",
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "attention_backend": "torch_native",
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "disable_overlap_schedule": True,
            "disable_radix_cache": True,
            "context_length": MOST_TOKENS,
            "max_total_tokens": 4 * MOST_TOKENS,
            "max_running_requests": 4,
            "log_level": "info",
            "custom_sigquit_handler": _fail_to_start,
        }
        self.engine = sglang.Engine(model_path=str(model), **usual | options)

    def continue_prompt(self, prompt, count):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        about = self.engine.generate(
            input_ids=prompt, sampling_params=sampling, return_logprob=True, logprob_start_len=0
        )["meta_info"]
        given, chosen = about["input_token_logprobs"][1:], about["output_token_logprobs"]
        return [each[1] for each in chosen], [each[0] for each in (*given, *chosen)]

    def on_ranks(self, function):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "function").write_bytes(cloudpickle.dumps(function))
            self.engine.collective_rpc("run_on_model", folder=folder)
            return [pickle.loads(each.read_bytes()) for each in sorted(Path(folder).glob("rank*"))]

    def reload(self, folder):
        self._check(*self.engine.update_weights_from_disk(str(folder)))

    def send(self, folder, part=""):
        self._check(*self.engine.begin_weight_update())
        try:
            self._check(*self.engine.update_weights_from_tensor(_tensors(folder, part)))
        finally:
            self._check(*self.engine.end_weight_update())

    @staticmethod
    def _check(succeeded, message, *_):
        # With a request still on its way out, it updates but reports that it kept its cache.
        if not succeeded and "not flushed" not in message:
            raise RuntimeError(message)


def _tensors(folder, part):
    """Last first, so that scales come before their codes."""
    found = {
        name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()
    }
    return [(name, found[name]) for name in sorted(found, reverse=True) if part in name]


def _call(pickled_function, model):
    return pickle.dumps(pickle.loads(pickled_function)(model))


def _fail_to_start(*_):
    raise RuntimeError("a worker of SGLang has failed")


def _run_on_model(updater, parameters):
    folder = Path(parameters["folder"])
    answer = _call((folder / "function").read_bytes(), updater.tp_worker.model_runner.model)
    (folder / f"rank{torch.distributed.get_rank()}").write_bytes(answer)


DRIVERS = {"vllm": Vllm, "sglang": Sglang}
