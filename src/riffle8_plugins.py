"""The entry points that vLLM and SGLang call in every process, whether or not riffle8 is wanted.

They stand outside the package, because importing that takes time and registers operators with
torch. Here the engine only learns a name; riffle8 is imported once a model asks for it.
"""

import importlib
import importlib.metadata
import os
import re
from typing import Any

METHOD = "riffle8"
# SGLang on ROCm refuses every name but its own, so this variable lends riffle8 one of those.
TAKEOVER_VARIABLE, TAKEN_METHOD = "RIFFLE8_TAKE_W8A8_FP8", "w8a8_fp8"

# The oldest and the newest release that riffle8 has been run in.
RELEASES = {"vllm": ((0, 26), (0, 32)), "sglang": ((1, 0), (1, 0))}


def register_with_vllm() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    register_quantization_config(METHOD)(_deferred_config(QuantizationConfig, "vllm", METHOD))


def register_with_sglang() -> None:
    from sglang.srt.layers import quantization
    from sglang.srt.server_args import add_quantization_method_choices

    add_quantization_method_choices([METHOD])
    names = [METHOD, TAKEN_METHOD] if _is_switched_on(TAKEOVER_VARIABLE) else [METHOD]
    ours = {name: _deferred_config(object, "sglang", name) for name in names}
    for methods in (quantization.QUANTIZATION_METHODS, quantization.CPU_QUANTIZATION_METHODS):
        # The first method that claims a checkpoint gets it, whichever one the user named.
        theirs = {name: config for name, config in methods.items() if name not in ours}
        methods.clear()
        methods.update(ours | theirs)


def check_release(engine: str) -> None:
    """The plugins rest on interfaces that the engines change freely."""
    version = importlib.metadata.version(engine)
    oldest, newest = RELEASES[engine]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        span = " to ".join(dict.fromkeys("{}.{}".format(*each) for each in (oldest, newest)))
        raise RuntimeError(f"riffle8 runs in {engine} {span}, but {version} is installed")


def _deferred_config(base: type, engine: str, name: str) -> type:
    """A class that answers what the engine asks of every method, and builds the real config."""

    def build(stored: dict[str, Any] | None) -> Any:
        check_release(engine)
        plugin = importlib.import_module(f"riffle8.integrations.engines.{engine}")
        return plugin.Riffle8Config(name, stored)

    class DeferredConfig(base):
        def __new__(cls) -> Any:  # the engine's call for a 16-bit checkpoint
            return build(None)

        from_config = staticmethod(build)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @staticmethod
        def override_quantization_method(_stored: Any, wanted: str | None, **_: Any) -> str | None:
            return name if wanted == name else None

    return DeferredConfig


def _is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {value!r}")
    return value == "1"
