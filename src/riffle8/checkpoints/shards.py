"""Writing tensors to safetensors files, with one file's worth in memory at a time."""

import mmap
from pathlib import Path

import torch
from torch import Tensor

from riffle8.checkpoints.files import INDEX, WEIGHTS, write_json

DEFAULT_SHARD_BYTES = 2 * 10**9
_SMALL_BYTES = 1 << 18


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

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, (file, names) in enumerate(self._shards.items(), 1):
            final = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            file.rename(self._folder / final)
            weight_map |= dict.fromkeys(names, final)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, index)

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
    """In pages of its own: between quantizing's temporaries, it would fragment malloc's heap."""
    if tensor.nbytes < _SMALL_BYTES:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
