"""Writing tensors to safetensors files, with one file's worth in memory at a time."""

import ctypes
import sys
from pathlib import Path

import torch
from torch import Tensor

from riffle8.checkpoints.files import index_name, write_json

DEFAULT_SHARD_BYTES = 2 * 10**9
_LARGE_BYTES = 1 << 20


class ShardWriter:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._shards: dict[Path, list[str]] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        """They go to the same file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        self._pending |= {name: _host_copy(tensor) for name, tensor in tensors.items()}
        self._pending_bytes += size
        self._total_bytes += size
        if size > _LARGE_BYTES:
            _release_free_pages()

    def finish(self, name: str) -> None:
        """name: of the file, if one holds everything."""
        self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, (file, names) in enumerate(self._shards.items(), 1):
            final = name if count == 1 else name.replace(".", f"-{number:05}-of-{count:05}.")
            file.rename(self._folder / final)
            weight_map |= dict.fromkeys(names, final)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(self._folder / index_name(name), index)

    def _flush(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        file = self._folder / f"shard-{len(self._shards) + 1}"
        try:
            save_file(self._pending, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{file} cannot be written: {error}") from error
        # safetensors makes its files private, and a server often runs as another user.
        file.chmod(self._folder.stat().st_mode & 0o666)
        self._shards[file] = list(self._pending)
        self._pending, self._pending_bytes = {}, 0


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _release_free_pages() -> None:
    """glibc keeps the holes that quantizing's temporaries leave between a shard's tensors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
