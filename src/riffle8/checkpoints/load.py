"""Loading a checkpoint as a transformers model."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import Progress, find_folder
from riffle8.checkpoints.fill import Filler
from riffle8.checkpoints.matching import Match, check_none_is_needed, match_tensors
from riffle8.checkpoints.skeleton import read_skeleton
from riffle8.compat.transformers_internals import (
    BUILDING,
    keeps_float32_modules,
    set_source_conversions,
    source_conversions,
)
from riffle8.convert.linear_weights import skipped_modules, untie_heads
from riffle8.convert.origin import remember_origin
from riffle8.convert.save_guard import guard_save_pretrained
from riffle8.convert.scheme import Scheme, resolve_scheme
from riffle8.hardware import default_device
from riffle8.models.fusion import fuse_model
from riffle8.ops.arguments import check_float_dtype
from riffle8.ops.ranks import Ranks
from riffle8.parallel.sharding import plan_sharding


def load(
    name_or_path: str | os.PathLike[str],
    scheme: Scheme | str = "auto",
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    skip: Iterable[str] = (),
    fuse: bool = True,
    mesh: Any = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Any:
    """A transformers model with 8-bit weights, from a folder or a name on the hub.

    scheme: for a float checkpoint. An 8-bit one keeps its own.
    device: by default the current GPU, if there is one.
    dtype: of everything that is not quantized; by default the checkpoint's.
    skip, fuse: as in `quantize_model`. A skipped layer that is stored in 8 bits is widened.
    mesh: as in `parallelize`. Each rank makes this call, and reads only its own slices.
    trust_remote_code: allow the checkpoint's own Python code to define the model.
    progress: called with the steps done and the steps in all.
    """
    ranks = None if mesh is None else Ranks.of(mesh)
    target = resolve_device(ranks.device_type if ranks and device is None else device)
    resolved = resolve_scheme(scheme, target)
    if resolved.needs_calibration:
        raise ValueError(
            "a static scheme needs sample inputs; use riffle8 convert --calibration, or "
            "r8.quantize_model(model, scheme, calibration=...)"
        )
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    contents = read_contents(find_folder(name_or_path))
    model = read_skeleton(contents, str(name_or_path), dtype, trust_remote_code)
    dtype = model.config.dtype
    match = match_tensors(model, contents)
    contents.note_what_is_not_applied()
    if match.is_8_bit and scheme != "auto":
        warnings.warn(f"{name_or_path} is already 8-bit, so it keeps its own scheme", stacklevel=2)

    if match.needs_transformers or keeps_float32_modules(model, dtype):
        with BUILDING:
            model = _load_with_transformers(model, contents, match, dtype)
        match = replace(match, tensors={})
    sharding = None if ranks is None else plan_sharding(model, ranks)
    filler = Filler(model, match, resolved, skipped_modules(model, skip), target, sharding)
    filler.fill(progress or (lambda done, total: None))
    untie_heads(model)
    remember_origin(model)
    if sharding is not None:
        sharding.connect(model)
    if fuse:
        with BUILDING:  # it runs the model's code, which may rely on the default dtype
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


def _load_with_transformers(
    skeleton: Any, contents: Contents, match: Match, dtype: torch.dtype
) -> Any:
    """The model with its float tensors, mapped whole. The rest get empty stand-ins."""
    state = {each.name: each.mapped() for each in (*match.tensors.values(), *match.derived)}
    for name in (*match.stacks, *(f"{name}.weight" for name in match.layers)):
        key = match.weight_names.get(name.removesuffix(".weight"), name)
        state[key] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(name).shape)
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
    check_none_is_needed(sorted(report["missing_keys"]), skeleton, contents)
    set_source_conversions(model, source_conversions(skeleton))
    model.name_or_path = model.config.name_or_path = skeleton.name_or_path
    if skeleton.can_generate():
        model.generation_config = skeleton.generation_config
    return model
