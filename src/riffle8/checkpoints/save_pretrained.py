"""A converted model's `save_pretrained`: the library's arguments, and the files of `save`."""

import os
from pathlib import Path
from typing import Any

from riffle8.checkpoints.save import write_checkpoint
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.convert.own_methods import SavePretrained

_FOR_THE_HUB = ("repo_id", "token", "private", "commit_message", "create_pr")
# Each asks for another kind of file, unless it has this value.
_FIXED = {
    "state_dict": None,
    "variant": None,
    "save_function": None,
    "safe_serialization": True,
    "save_original_format": True,
    "use_flashpack": False,
    "distributed_checkpoint": False,
}


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    push_to_hub: bool = False,
    save_peft_format: bool = True,  # concerns only adapters, which their library writes
    **options: Any,
) -> None:
    from transformers.utils.hub import convert_file_size_to_int

    for_the_hub = {name: options.pop(name) for name in _FOR_THE_HUB if name in options}
    for name, value in options.items():
        if name not in _FIXED:
            raise TypeError(f"save_pretrained got the unknown argument {name!r}")
        if value is not _FIXED[name]:
            raise ValueError(f"an 8-bit model can be saved only with {name}={_FIXED[name]}")
    shard_bytes = convert_file_size_to_int(max_shard_size)
    if shard_bytes < 1:
        raise ValueError(f"max_shard_size must be positive, got {max_shard_size!r}")
    if not is_main_process:
        return
    write_checkpoint(model, save_directory, overwrite=True, shared=True, shard_bytes=shard_bytes)
    if push_to_hub:
        repository = for_the_hub.pop("repo_id", Path(save_directory).name)
        model.push_to_hub(repository, **for_the_hub)


SavePretrained.write = staticmethod(save_pretrained)
