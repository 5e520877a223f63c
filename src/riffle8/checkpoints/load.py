"""Loading a checkpoint tensor by tensor: 8-bit weights as they are, float ones quantized."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.files import CheckpointError, Progress, find_folder
from riffle8.checkpoints.matching import LayerSource, Match, check_complete, match_tensors
from riffle8.checkpoints.skeleton import build_skeleton, read_config, stored_dtype
from riffle8.functional import preshuffle
from riffle8.hardware import default_device
from riffle8.nn.fusion import fuse_model
from riffle8.nn.layers import WeightGroup, find_weights, skipped_modules, untie_heads
from riffle8.nn.save_guard import guard_save_pretrained
from riffle8.nn.scheme import Scheme, resolve_scheme
from riffle8.ops.arguments import check_float_dtype


def load(
    name_or_path: str | os.PathLike[str],
    scheme: Scheme | str = "auto",
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    skip: Iterable[str] = (),
    fuse: bool = True,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Any:
    """A transformers model with 8-bit linear layers, from a folder or a name on the hub.

    scheme: for a float checkpoint. An 8-bit one keeps its own.
    device: by default the current GPU, if there is one.
    dtype: of everything that is not quantized; by default the checkpoint's.
    skip, fuse: as in `quantize_model`. A skipped layer that is stored in 8 bits is widened.
    trust_remote_code: allow the checkpoint's own Python code to define the model.
    progress: called with the steps done and the steps in all.
    """
    target = resolve_device(device)
    resolved = resolve_scheme(scheme, target)
    if resolved.needs_calibration:
        raise ValueError(
            "a static scheme needs sample inputs; use riffle8 convert --calibration, or "
            "r8.quantize_model(model, scheme, calibration=...)"
        )
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    contents = read_contents(find_folder(name_or_path))
    config = read_config(contents.folder, str(name_or_path), trust_remote_code)
    dtype = dtype or stored_dtype(config, contents.others.values())
    model = build_skeleton(contents.folder, config, dtype, trust_remote_code)
    match = match_tensors(model, contents)
    contents.note_cache_scales()
    if match.layers and scheme != "auto":
        warnings.warn(f"{name_or_path} is already 8-bit, so it keeps its own scheme", stacklevel=2)

    if match.needs_transformers or _keeps_layers_in_float32(model, dtype):
        model, match = _load_with_transformers(model, contents, match, dtype), Match(match.layers)
    _fill(model, match, resolved, skip, target, progress or (lambda done, total: None))
    untie_heads(model)
    if fuse:
        fuse_model(model)
    guard_save_pretrained(model)
    return model


def resolve_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        return default_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device {str(device)!r} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def _keeps_layers_in_float32(model: Any, dtype: torch.dtype) -> bool:
    if getattr(model, "_keep_in_fp32_modules_strict", None):
        return dtype.itemsize == 2
    return dtype == torch.float16 and bool(getattr(model, "_keep_in_fp32_modules", None))


def _load_with_transformers(
    skeleton: Any, contents: Contents, match: Match, dtype: torch.dtype
) -> Any:
    """The model with its float tensors, mapped whole. 8-bit weights get empty stand-ins."""
    state = {name: stored.mapped() for name, stored in contents.others.items()}
    for layer in (source.stored for source in match.layers.values()):
        state[f"{layer.name}.weight"] = torch.zeros((), dtype=dtype).expand(layer.shape)
    try:
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # parts that it merges are missing or misshapen
        raise CheckpointError(f"{contents.folder} does not fit its model: {error}") from error
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(
            f"{name} in {contents.folder} has shape {tuple(found)}, not {tuple(expected)}"
        )
    check_complete(contents, sorted(report["missing_keys"]))
    model.name_or_path = model.config.name_or_path = skeleton.name_or_path
    if skeleton.can_generate():
        model.generation_config = skeleton.generation_config
    return model


def _fill(
    model: nn.Module,
    match: Match,
    scheme: Scheme,
    skip: Iterable[str],
    device: torch.device,
    progress: Progress,
) -> None:
    """Put every tensor on `device`, from `match` if it is there and from the model if not."""
    # Holding the skeleton's tensors keeps their ids taken.
    state = model.state_dict(keep_vars=True) if match.tensors else {}
    sources = {id(state[name]): stored for name, stored in match.tensors.items()}

    def values(tensor: Tensor) -> Tensor:
        if id(tensor) in sources:
            return sources[id(tensor)].read(device, tensor.dtype)
        return tensor.detach().to(device)

    stored = _stored_groups(model, match)
    groups = list(stored) or find_weights(model, skip, head=scheme.head)
    widened = skipped_modules(model, skip) if stored else set()
    slots = _other_tensors(model, {layer for group in groups for layer in group.layers})

    def install(group: WeightGroup) -> None:
        if group not in stored:
            group.install(scheme.pack(group.as_matrix(values(group.weight))))
            return
        weight = stored[group].read(device, group.weight.dtype)
        if widened.isdisjoint(group.layers):
            group.install(preshuffle(weight))
        else:
            group.install_floats(weight.dequantize(weight.dtype))

    def move(holders: list[tuple[dict, str]]) -> None:
        old = holders[0][0][holders[0][1]]
        new = values(old)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for table, name in holders:
            table[name] = new

    # Largest first: the memory needed to quantize it is then free again for what follows.
    groups.sort(key=lambda each: -each.weight.numel())
    steps: list[tuple[Callable, Any]] = [(install, group) for group in groups]
    steps += [(move, holders) for holders in slots]
    for done, (step, argument) in enumerate(steps, 1):
        step(argument)
        progress(done, len(steps))


def _stored_groups(model: nn.Module, match: Match) -> dict[WeightGroup, LayerSource]:
    """Each 8-bit layer on disk, with the layers that are tied to it and have no codes there."""
    modules = {model.get_submodule(name): name for name in match.layers}
    tied: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in modules:
            tied[id(module.weight)].append(module)
    return {
        WeightGroup(name, (module, *tied[id(module.weight)])): match.layers[name]
        for module, name in modules.items()
    }


def _other_tensors(model: nn.Module, converted: set[nn.Module]) -> list[list[tuple[dict, str]]]:
    """For each tensor but the weights of `converted`, the places that hold it."""
    slots: dict[int, list[tuple[dict, str]]] = defaultdict(list)
    for module in model.modules():
        tables: list[dict] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and not (name == "weight" and module in converted):
                    slots[id(tensor)].append((table, name))
    return list(slots.values())
