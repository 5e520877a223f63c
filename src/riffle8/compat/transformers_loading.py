"""The places in `from_pretrained` that transformers gives a quantizer no say in.

Its own reader keeps every file mapped, casts or refuses the tensors of formats whose packages are
missing, and offloads to the disk before it quantizes. So a quantizer may bring a reader instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor

READER = "riffle8_reader"  # a model's attribute while it loads


class Reader(Protocol):
    def read(self, model: Any, load_config: Any, load_floats: Callable[..., Any]) -> Any:
        """In place of transformers' reader, which `load_floats(state=None)` runs on the CPU.

        Gives the report of what is missing, and accelerate's index of the weights on disk.
        """

    def finish(self, model: Any, load_config: Any) -> None:
        """After what is missing was initialized, and before accelerate dispatches the model."""


@functools.cache
def allow_own_readers(check_plain: Callable[[list[str]], None]) -> None:
    """`check_plain` is shown the files of a model that no quantizer loads."""
    from transformers import PreTrainedModel

    read, finalize = PreTrainedModel._load_pretrained_model, PreTrainedModel._finalize_model_loading

    @functools.wraps(read)
    def own_read(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        reader: Reader | None = vars(model).get(READER)
        if reader is None:
            if load_config.hf_quantizer is None:
                check_plain(checkpoint_files or [])
            return read(model, state_dict, checkpoint_files, load_config, **options)

        def load_floats(state: dict[str, Tensor] | None = None) -> Any:
            plain = dataclasses.replace(load_config, device_map=None, hf_quantizer=None)
            return read(model, state_dict if state is None else state, checkpoint_files, plain)[0]

        return reader.read(model, load_config, load_floats)

    @functools.wraps(finalize)
    def own_finalize(model: Any, load_config: Any, loading_info: Any) -> Any:
        loading_info = finalize(model, load_config, loading_info)
        reader: Reader | None = vars(model).pop(READER, None)
        if reader is not None:
            reader.finish(model, load_config)
        return loading_info

    PreTrainedModel._load_pretrained_model = staticmethod(own_read)
    PreTrainedModel._finalize_model_loading = staticmethod(own_finalize)


@functools.cache
def before_choosing_a_quantizer(choose: Callable[[Any, Any], Any]) -> None:
    """`choose(config, quantization_config)` gives the second anew, and may change the first."""
    from transformers import modeling_utils

    original = modeling_utils.get_hf_quantizer

    @functools.wraps(original)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        return original(config, choose(config, quantization_config), *args, **kwargs)

    modeling_utils.get_hf_quantizer = get_hf_quantizer


def empty_report(model: Any) -> Any:
    """Of a loader that has read nothing."""
    from transformers.utils.loading_report import LoadStateDictInfo

    return LoadStateDictInfo(set(model.state_dict()), set(), set(), [], {}, set())


def tie_skeleton(model: Any) -> None:
    """transformers ties weights only after reading, and switches `tie_weights` off until then."""
    for target, source in model.all_tied_weights_keys.items():
        owner, _, name = target.rpartition(".")
        setattr(model.get_submodule(owner), name, model.get_parameter_or_buffer(source))


def forget_broken_ties(model: Any) -> None:
    """Or transformers would tie an 8-bit head to the embedding again."""
    find = model.get_parameter_or_buffer
    for target, source in list(model.all_tied_weights_keys.items()):
        if find(target) is not find(source):
            del model.all_tied_weights_keys[target]


def apply_dtype_plan(model: Any, load_config: Any) -> None:
    """Give the empty parameters that the model wants in float32 that type."""
    from transformers.core_model_loading import build_glob_alternation

    for glob, dtype in (load_config.dtype_plan or {}).items():
        pattern = build_glob_alternation([glob])[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and pattern.search(name):
                tensor.data = tensor.data.to(dtype)


def mark_as_loaded(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        tensor._is_hf_initialized = True


def without_default_hub_kernels(model: Any) -> None:
    """Those that newer releases fetch unasked would replace the very modules that are fused."""

    def set_use_kernels(use_kernels: Any, kernel_config: Any = None, *rest: Any) -> None:
        del vars(model)["set_use_kernels"]
        model.set_use_kernels(use_kernels and kernel_config is not None, kernel_config, *rest)

    vars(model)["set_use_kernels"] = set_use_kernels
