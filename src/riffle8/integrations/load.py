"""Loading a checkpoint as a transformers model: `from_pretrained`, after checks of the files."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from riffle8.checkpoints.adapters import check_task, find_model
from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import Progress
from riffle8.checkpoints.hub import Snapshot
from riffle8.checkpoints.reading import Request
from riffle8.checkpoints.skeleton import read_skeleton
from riffle8.checkpoints.source import OPTIONS, Place, Source
from riffle8.compat.transformers_internals import BUILDING
from riffle8.convert.scheme import Scheme, resolve_scheme
from riffle8.hardware import resolve_device
from riffle8.ops.arguments import check_float_dtype
from riffle8.ops.ranks import Ranks

_PLACEMENT = ("device_map", "max_memory", "offload_folder", "offload_buffers")


def load(
    name_or_path: Place,
    scheme: Scheme | str = "auto",
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    skip: Iterable[str] = (),
    fuse: bool = True,
    cache: str | None = None,
    mesh: Any = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """A transformers model with 8-bit weights, from a folder or a name on the hub.

    An adapter is put on the base model that it names.

    scheme: for a float checkpoint. An 8-bit one keeps its own.
    device: by default the current GPU, if there is one.
    dtype: of everything that is not quantized; by default the checkpoint's.
    skip, fuse, cache: as in `quantize_model`. A skipped layer that is stored in 8 bits is widened.
    mesh: as in `parallelize`. Each rank makes this call, and reads only its own slices.
    trust_remote_code: allow the checkpoint's own Python code to define the model.
    progress: called with the steps done and the steps in all.
    options: as in `from_pretrained`: `revision`, `token`, `subfolder`, `cache_dir`,
        `local_files_only`, `force_download`, `device_map` and its options, `attn_implementation`,
        and fields of the model's configuration.
    """
    from riffle8.integrations.transformers import PreparedConfig

    source = Source.of(name_or_path, **_take(options, OPTIONS))
    placement = _take(options, _PLACEMENT)
    if placement and "device_map" not in placement:
        raise ValueError(f"{next(iter(placement))} has an effect only with a device_map")
    if placement and (device is not None or mesh is not None):
        raise ValueError("device_map places the model, so it goes with neither device nor mesh")
    ranks = None if mesh is None else Ranks.of(mesh)
    target = resolve_device(ranks.device_type if ranks and device is None else device)
    resolve_scheme(scheme, target)  # unlike the config, this takes no None
    config = PreparedConfig(scheme, skip=skip, fuse=fuse, cache=cache)
    if options.pop("use_safetensors", None) is False:
        raise ValueError("r8.load reads only safetensors; from_pretrained takes other files too")
    older_dtype = options.pop("torch_dtype", None)  # as in transformers, the newer name wins
    dtype = _resolve_dtype(older_dtype if dtype is None else dtype)

    source, folder, adapter = find_model(source)
    contents = read_contents(folder)
    skeleton = read_skeleton(contents, source, dtype, trust_remote_code, **options)
    if adapter is not None:
        check_task(adapter, skeleton)
    if not source.is_local:
        source = replace(source, revision=Snapshot(source, folder).commit)
    report = progress or (lambda done, total: None)
    config.request = Request(
        contents,
        config.scheme_on,
        config.skip,
        report,
        strict=True,
        device=None if placement else target,
        ranks=ranks,
        source=source,
        skeleton=skeleton,
    )
    with BUILDING:
        model = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict={},
            dtype=skeleton.config.dtype,
            quantization_config=config,
            generation_config=skeleton.generation_config if skeleton.can_generate() else None,
            use_kernels=False,
            **placement,
        )
    if adapter is not None:
        if any(each.is_meta for each in model.parameters()):  # transformers would leave it empty
            raise ValueError(
                f"{name_or_path} is an adapter, which cannot be put on offloaded layers; merge it "
                "into its base model first"
            )
        model.load_adapter(str(adapter))
    return model


def _take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes them from `options`. None stands for the default."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def _resolve_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    found: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_float_dtype("dtype", found)
    return found
