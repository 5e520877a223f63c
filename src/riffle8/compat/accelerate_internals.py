"""Teaching accelerate's disk offloading about tensors that consist of other tensors.

It writes each weight as one NumPy array, and offers no hook to write it in another way.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

_MARK = "riffle8"  # in the index, for a file that accelerate itself could not read


@functools.cache
def offload_in_own_format(
    kind: type, write: Callable[[Any, str], None], read: Callable[[str], Tensor]
) -> None:
    """From here on, tensors of `kind` go through `write(tensor, file)` and `read(file)`."""
    from accelerate.utils import offload

    write_array, read_array = offload.offload_weight, offload.load_offloaded_weight

    def offload_weight(
        weight: Any, weight_name: str, offload_folder: Any, index: Any = None
    ) -> Any:
        if not isinstance(weight, kind):
            return write_array(weight, weight_name, offload_folder, index)
        write(weight, os.path.join(offload_folder, f"{weight_name}.dat"))
        if index is not None:
            index[weight_name] = {"dtype": _MARK, "shape": list(weight.shape)}  # type: ignore[attr-defined]
        return index

    def load_offloaded_weight(weight_file: str, weight_info: dict[str, Any]) -> Tensor:
        if weight_info["dtype"] == _MARK:
            return read(weight_file)
        return read_array(weight_file, weight_info)

    offload.offload_weight, offload.load_offloaded_weight = offload_weight, load_offloaded_weight


def write_offloaded(
    tensor: Tensor, name: str, folder: str | os.PathLike[str], index: dict[str, Any]
) -> None:
    """Through the module, since `accelerate.utils` holds the function as it was before."""
    from accelerate.utils import offload

    os.makedirs(folder, exist_ok=True)
    offload.offload_weight(tensor, name, folder, index)
