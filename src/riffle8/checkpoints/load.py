"""Loading a 16-bit checkpoint, quantizing each weight as it is read."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.files import CheckpointError, StoredTensor, find_folder, list_tensors
from riffle8.checkpoints.skeleton import build_skeleton, model_class, read_config
from riffle8.hardware import default_device
from riffle8.nn.layers import WeightGroup, find_weights, untie_heads
from riffle8.nn.scheme import Scheme, resolve_scheme
from riffle8.ops.arguments import check_float_dtype

Progress = Callable[[int, int], None]  # steps done, and steps in all

_FLOAT_CODES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def load(
    name_or_path: str | os.PathLike[str],
    scheme: Scheme | str = "auto",
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    skip: Iterable[str] = (),
    progress: Progress | None = None,
) -> Any:
    """A transformers model with 8-bit linear layers, from a folder or a name on the hub.

    device: by default the current GPU, if there is one.
    dtype: of everything that is not quantized; by default the checkpoint's.
    skip: as in `quantize_model`.
    progress: called with the steps done and the steps in all.
    """
    target = resolve_device(device)
    scheme = resolve_scheme(scheme, target)
    if scheme.needs_calibration:
        raise ValueError(
            "a static scheme needs sample inputs; load the model with transformers and call "
            "r8.quantize_model(model, scheme, calibration=...)"
        )
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    folder = find_folder(name_or_path)
    config = read_config(folder)
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{name_or_path} is already quantized; only float checkpoints load")
    config.name_or_path = str(name_or_path)
    stored = list_tensors(folder)
    dtype = dtype or config.dtype or _commonest_float_dtype(stored.values())

    model = build_skeleton(folder, config, dtype)
    sources = _match(model, stored)
    if sources is None or _keeps_layers_in_float32(model, dtype):
        model, sources = _load_with_transformers(folder, config, dtype), {}
    groups = find_weights(model, skip, head=scheme.head)
    _fill(model, groups, sources, scheme, target, progress or (lambda done, total: None))
    if scheme.head:
        untie_heads(model)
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


def _commonest_float_dtype(tensors: Iterable[StoredTensor]) -> torch.dtype:
    dtypes = [_FLOAT_CODES[each.dtype_code] for each in tensors if each.dtype_code in _FLOAT_CODES]
    return max(set(dtypes), key=dtypes.count, default=torch.float32)


def _match(model: Any, stored: dict[str, StoredTensor]) -> dict[int, StoredTensor] | None:
    """Where each parameter and persistent buffer is stored, by its `id`.

    None if the checkpoint does not hold them under the model's own names and shapes.
    """
    tensors: dict[int, Tensor] = {}
    candidates: dict[int, list[StoredTensor]] = defaultdict(list)
    prefix = f"{model.base_model_prefix}."
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensors[id(tensor)] = tensor
        spellings = (name, name.removeprefix(prefix), prefix + name)
        candidates[id(tensor)] += [stored[each] for each in spellings if each in stored][:1]

    for key, tensor in tensors.items():
        # With both sides of a tie on disk, only their values tell whether it still holds.
        if len(candidates[key]) != 1 or candidates[key][0].shape != tensor.shape:
            return None
        source = candidates[key][0]
        if tensor.is_floating_point() and source.dtype_code not in _FLOAT_CODES:
            raise CheckpointError(
                f"{source.name} in {source.file} is {source.dtype_code}, but the configuration "
                "describes no quantization"
            )
    return {key: found[0] for key, found in candidates.items()}


def _keeps_layers_in_float32(model: Any, dtype: torch.dtype) -> bool:
    if getattr(model, "_keep_in_fp32_modules_strict", None):
        return dtype.itemsize == 2
    return dtype == torch.float16 and bool(getattr(model, "_keep_in_fp32_modules", None))


def _load_with_transformers(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """For checkpoints whose tensors transformers renames or merges. This maps them whole."""
    model, report = model_class(config).from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} in {folder} has shape {tuple(found)}, not {tuple(expected)}")
    if missing := sorted(report["missing_keys"]):
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"{folder} lacks the tensor {missing[0]}{others}")
    return model


def _fill(
    model: nn.Module,
    groups: list[WeightGroup],
    sources: dict[int, StoredTensor],
    scheme: Scheme,
    device: torch.device,
    progress: Progress,
) -> None:
    """Put every tensor on `device`, from `sources` if it is there and from the model if not."""
    originals = [*model.parameters(), *model.buffers()] if sources else []  # keeps their ids taken

    def values(tensor: Tensor) -> Tensor:
        if id(tensor) in sources:
            return sources[id(tensor)].read(device, tensor.dtype)
        return tensor.detach().to(device)

    converted = {layer for group in groups for layer in group.layers}
    slots: dict[int, list[tuple[dict, str]]] = defaultdict(list)
    for module in model.modules():
        tables: list[dict] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and not (name == "weight" and module in converted):
                    slots[id(tensor)].append((table, name))

    total = len(groups) + len(slots)
    # Largest first: the memory needed to quantize it is then free again for what follows.
    for done, group in enumerate(sorted(groups, key=lambda each: -each.weight.numel()), 1):
        group.install(scheme.pack(group.as_matrix(values(group.weight))))
        progress(done, total)
    for done, holders in enumerate(slots.values(), len(groups) + 1):
        old = holders[0][0][holders[0][1]]
        new = values(old)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for table, name in holders:
            table[name] = new
        progress(done, total)
    del originals
