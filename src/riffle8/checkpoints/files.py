"""Finding a checkpoint's files, and reading its tensors one at a time."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.hub import Snapshot, is_hub_name, look_in_cache
from riffle8.checkpoints.source import Place, Source
from riffle8.formats import FORMATS
from riffle8.ops.cuts import Cut

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"

Progress = Callable[[int, int], None]  # steps done, and steps in all

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I8": torch.int8,
}
_HINTS = {
    ADAPTER_CONFIG: "; it is an adapter, which r8.load puts on its base model",
    "model_index.json": "; it is a pipeline, so name the subfolder of one of its models",
}
_KEPT_BYTES = 32 * 2**20  # pages of a file that stays mapped count as memory in use


@dataclass
class _OpenFiles:
    handles: dict[Path, Any] = field(default_factory=dict)
    bytes_read: int = 0


_open_files: ContextVar[_OpenFiles | None] = ContextVar("riffle8_open_files", default=None)


def find_folder(place: Place, *, weights: bool = True) -> Path:
    """A local folder as it is; for a hub name, its configuration and `weights`, downloaded."""
    source = Source.of(place)
    path = Path(source.name).expanduser()
    if path.is_dir():
        path /= source.subfolder
        if not (path / CONFIG).is_file():
            hints = (hint for file, hint in _HINTS.items() if (path / file).is_file())
            raise CheckpointError(f"{path} holds no {CONFIG}{next(hints, '')}")
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds it and {CONFIG}")

    snapshot = Snapshot.holding(source, CONFIG)
    if source.force_download or not _is_complete(snapshot.folder):
        for file in (MODELOPT_CONFIG, index_name(weights_name_in(snapshot.folder))):
            snapshot.fetch_if_present(file)
        for file in weight_files(snapshot.folder) if weights else ():
            snapshot.fetch_if_present(file)
    return snapshot.folder


def _is_complete(folder: Path) -> bool:
    """Whether the cache holds the weights and all that they need, so the hub need not answer."""
    if not all((folder / each).is_file() for each in weight_files(folder)):
        return False
    is_described = read_json(folder / CONFIG).get("quantization_config")
    return bool(is_described) or all(
        each.dtype not in FORMATS for each in list_tensors(folder).values()
    )


def find_generation_config(source: Source, folder: Path) -> Path | None:
    """folder: what `find_folder` gave for that source."""
    if not source.is_local:
        Snapshot(source, folder).fetch_if_present(GENERATION_CONFIG, warn_offline=True)
    return folder / GENERATION_CONFIG if (folder / GENERATION_CONFIG).is_file() else None


def folder_if_here(source: Source) -> Path | None:
    """A local folder, or the one in the hub's cache for a name. Nothing is fetched."""
    if not source.name:
        return None
    if source.is_local:
        return Path(source.name, source.subfolder).expanduser()
    cached = look_in_cache(source, CONFIG, source.revision) if is_hub_name(source.name) else None
    return Path(cached).parent if isinstance(cached, str) else None


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json finds the encoding itself
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def is_diffusers_config(fields: dict[str, Any]) -> bool:
    return "_class_name" in fields and "model_type" not in fields


def weights_name(config: dict[str, Any]) -> str:
    """Of the file that holds a model's weights, if one holds them all."""
    return DIFFUSERS_WEIGHTS if is_diffusers_config(config) else WEIGHTS


def weights_name_in(folder: Path) -> str:
    return weights_name(read_json(folder / CONFIG)) if (folder / CONFIG).is_file() else WEIGHTS


def index_name(weights: str) -> str:
    return f"{weights}.index.json"


def weight_files(folder: Path) -> list[str]:
    return sorted(set(_read_index(folder).values())) or [weights_name_in(folder)]


def _read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor; empty for a checkpoint of one file."""
    index = folder / index_name(weights_name_in(folder))
    if not index.is_file():
        return {}
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} holds no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} points outside its folder, to {name!r}")
    return weight_map


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype_code: str  # safetensors' own: "BF16", "F8_E4M3", ...

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    @property
    def dtype(self) -> torch.dtype | None:
        """None for the types that no weight has."""
        return _DTYPES.get(self.dtype_code)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype_code)  # all but BOOL name their width
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def mapped(self, cut: Cut | None = None) -> Tensor:
        """A view of the file, of which only the pages that are used get read."""
        with _opened(self.file, self.nbytes) as tensors:
            whole = tensors.get_tensor(self.name)
        return whole if cut is None else cut.of(whole)

    def read(
        self, device: torch.device, dtype: torch.dtype | None = None, cut: Cut | None = None
    ) -> Tensor:
        return self.mapped(cut).to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def list_tensors(folder: Path, files: Sequence[Path] | None = None) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint, from the files' headers.

    files: those that a library has chosen, which may be another variant than the folder's usual.
    """
    listing: dict[str, StoredTensor] = {}
    usual = [folder / name for name in weight_files(folder)]
    index = _read_index(folder) if files is None or set(files) == set(usual) else {}
    for file in files or usual:
        if not file.is_file():
            raise CheckpointError(
                f"{file} is missing; weights are read from safetensors files only"
            )
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118  (not a dict)
                if name in listing and name not in index:
                    raise CheckpointError(f"{listing[name]} is also in {file}")
                if name in listing and file != folder / index[name]:
                    continue
                header = tensors.get_slice(name)
                shape = tuple(header.get_shape())
                listing[name] = StoredTensor(file, name, shape, header.get_dtype())
    for name in sorted(index.keys() - listing.keys()):
        raise CheckpointError(
            f"{folder / index[name]} lacks the tensor {name}, which the index lists"
        )
    return listing


@contextlib.contextmanager
def files_kept_open() -> Iterator[None]:
    """For reading many small tensors, as opening a file parses its whole header."""
    token = _open_files.set(_OpenFiles())
    try:
        yield
    finally:
        _open_files.reset(token)


@contextlib.contextmanager
def _opened(file: Path, to_read: int = 0) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    kept = _open_files.get()
    try:
        if kept is None:
            with safe_open(file, "pt") as tensors:
                yield tensors
        else:
            if kept.bytes_read + to_read > _KEPT_BYTES:
                kept.handles.clear()
                kept.bytes_read = 0
            if file not in kept.handles:
                kept.handles[file] = safe_open(file, "pt")
            kept.bytes_read += to_read
            yield kept.handles[file]
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from error
