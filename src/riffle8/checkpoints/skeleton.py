"""Building a transformers model whose parameters take no memory yet."""

import contextlib
import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.config_checks import SizeBound, check_built, check_fields, invalid_config
from riffle8.checkpoints.contents import Contents
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import (
    CONFIG,
    StoredTensor,
    find_generation_config,
    is_diffusers_config,
    read_json,
)
from riffle8.checkpoints.formats import CONFIG_KEYS
from riffle8.checkpoints.names import Names
from riffle8.checkpoints.source import Source
from riffle8.compat.transformers_internals import BUILDING, build_model, with_special_floats
from riffle8.formats import FLOAT_DTYPES

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModel")


def read_config(
    folder: Path, source: Source, trust_remote_code: bool = False, **overrides: Any
) -> Any:
    """The configuration of the source's model, without its quantization."""
    from transformers import CONFIG_MAPPING

    fields = without_quantization(read_json(folder / CONFIG))
    fields = with_special_floats(fields)
    check_fields(fields, folder / CONFIG)
    kind, own_classes = fields.get("model_type"), fields.get("auto_map") or {}
    if trust_remote_code and "AutoConfig" in own_classes:
        config_class = _remote_class(own_classes["AutoConfig"], source)
    elif isinstance(kind, str) and kind.lower() in CONFIG_MAPPING and kind not in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[kind.lower()]
        fields["model_type"] = kind.lower()
    elif isinstance(kind, str) and kind in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[kind]
    else:
        if is_diffusers_config(fields):
            raise CheckpointError(
                f"{folder} holds a model of diffusers; load it with the from_pretrained of its "
                "class, and quantization_config=r8.Riffle8Config()"
            )
        hint = "; it brings its own code, which runs only with trust_remote_code"
        raise CheckpointError(
            f"{folder / CONFIG} has the model_type {kind!r}, which transformers does not know"
            f"{hint if own_classes else ''}"
        )
    try:
        config, unknown = config_class.from_dict(
            fields if trust_remote_code else _without_kernels(fields),
            return_unused_kwargs=True,
            **overrides,
        )
    except Exception as error:  # each configuration class checks its fields in its own way
        raise invalid_config(fields | overrides, folder / CONFIG, error) from error
    if unknown:
        raise TypeError(
            f"unknown argument {next(iter(unknown))!r}: it is neither an option of r8.load nor a "
            f"field of {config_class.__name__}"
        )
    config.name_or_path = source.name
    return config


def without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in CONFIG_KEYS
    }


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """An attention implementation may name a repository, whose code transformers would run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not ("_implementation" in key and "/" in str(value))
    }


def _remote_class(reference: str, source: Source) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        return get_class_from_dynamic_module(reference, source.name, **source.options)
    except (OSError, ImportError, AttributeError) as error:
        raise CheckpointError(f"{reference} of {source} cannot be imported: {error}") from error


def model_dtype(configured: Any, tensors: Iterable[StoredTensor]) -> torch.dtype:
    """The configured float type, or else the commonest among `tensors`."""
    if configured in FLOAT_DTYPES:
        return configured
    dtypes = [each.dtype for each in tensors if each.dtype and each.dtype in FLOAT_DTYPES]
    return max(set(dtypes), key=dtypes.count, default=torch.float32)


def model_class(config: Any, source: Source, trust_remote_code: bool = False) -> Any:
    import transformers

    own_classes = getattr(config, "auto_map", None) or {}
    if trust_remote_code:
        named = [
            each
            for each in own_classes.values()
            if str(each).rpartition(".")[2] in (config.architectures or ())
        ]
        named += [own_classes[key] for key in _AUTO_CLASSES if key in own_classes]
        if named:
            return _remote_class(named[0], source)
    if exported := _named_class(config, transformers):
        return exported
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            default = mapping[type(config)]
            # A part that was saved alone, such as Whisper's encoder, is not exported.
            return _named_class(config, inspect.getmodule(default)) or default
    raise CheckpointError(f"transformers has no model for the architecture {config.architectures}")


def _named_class(config: Any, module: ModuleType | None) -> Any:
    """The first of the configuration's architectures that is a model in `module`, if any is."""
    from transformers import PreTrainedModel

    for name in config.architectures or ():
        found = getattr(module, str(name), None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found
    return None


def read_skeleton(
    contents: Contents,
    source: Source,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
    **overrides: Any,
) -> Any:
    """The source's model, with its parameters on the meta device.

    Buffers are real, since those that a checkpoint leaves out exist only as the constructor
    computes them.
    """
    file = contents.folder / CONFIG
    with BUILDING:
        config = read_config(contents.folder, source, trust_remote_code, **overrides)
        dtype = dtype or model_dtype(config.dtype, contents.others.values())
        kind = model_class(config, source, trust_remote_code)
        _check_size(kind, config, dtype, SizeBound(file, contents.tensors))
        try:
            with _on_each_parameter(_to_meta):
                model = build_model(kind, config, dtype)
            model.tie_weights()
        except Exception as error:  # each model meets a bad field in its own way
            raise invalid_config(read_json(file), file, error) from error
    check_built(model, file)
    if _was_saved_without_head(model, contents):
        warnings.warn(
            f"{file} names a {kind.__name__}, but the files hold only its "
            f"{type(model.base_model).__name__}, so that is what is loaded",
            stacklevel=3,
        )
        model = model.base_model
    if model.can_generate():
        settings = find_generation_config(source, contents.folder) or file
        model.generation_config = _read_generation_config(settings)
    return model.eval()


def _was_saved_without_head(model: Any, contents: Contents) -> bool:
    """As embedding models often are. A tied head needs no tensor, so it is never missed."""
    if any(each.name.startswith(f"{model.base_model_prefix}.") for each in contents.tensors):
        return False
    in_base = set(model.base_model.parameters())
    head = {name for name, each in model.named_parameters() if each not in in_base}
    names_of = Names(model)
    found = {name for each in contents.tensors for name in names_of(each.name)[0]}
    return bool(head and found) and head.isdisjoint(found)


def _check_size(kind: Any, config: Any, dtype: torch.dtype, bound: SizeBound) -> None:
    """Builds the model once wholly on the meta device, where no size can exhaust the memory."""

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        bound.count_parameter(f"a {type(module).__name__}'s {name}", parameter)

    try:
        with torch.device("meta"), _on_each_parameter(count):
            model = build_model(kind, copy.deepcopy(config), dtype)
    except CheckpointError:
        raise
    except Exception:  # the real build meets it too, unless the meta device was the cause
        return
    for name, buffer in model.named_buffers():
        bound.check_size(name, buffer)


def _to_meta(module: nn.Module, name: str, parameter: Tensor) -> nn.Parameter | None:
    return (
        None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    )


@contextlib.contextmanager
def _on_each_parameter(hook: Callable[[nn.Module, str, Tensor], Any]) -> Iterator[None]:
    """Calls `hook` for each one that this thread registers."""
    builder = threading.get_ident()
    with nn.modules.module.register_module_parameter_registration_hook(
        lambda *arguments: hook(*arguments) if threading.get_ident() == builder else None
    ):
        yield


def _read_generation_config(file: Path) -> Any:
    from transformers import GenerationConfig

    fields = read_json(file)
    try:
        if file.name == CONFIG:  # where older checkpoints keep these settings
            return GenerationConfig.from_model_config(with_special_floats(fields))
        return GenerationConfig.from_dict(fields)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file} is not valid: {error}") from error
