"""Loading a float checkpoint whole, and quantizing it with the help of a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import Progress, find_folder
from riffle8.checkpoints.load import load
from riffle8.convert.quantize_model import quantize_model
from riffle8.convert.scheme import Scheme


def load_calibrated(
    name: str,
    scheme: Scheme | str,
    windows: Sequence[Tensor],
    *,
    device: torch.device,
    skip: Sequence[str],
    trust_remote_code: bool,
    progress: Progress,
) -> Any:
    if read_contents(find_folder(name)).layers:
        raise ValueError(f"{name} is already 8-bit; calibration needs the float checkpoint")
    model = load(name, device=device, skip=["*"], trust_remote_code=trust_remote_code)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"a {type(model).__name__} does not run on a text alone; give its inputs to "
            "r8.quantize_model(model, calibration=...)"
        )

    def samples() -> Iterator[Tensor]:
        for done, window in enumerate(windows):
            progress(done, len(windows))
            yield window

    return quantize_model(model, scheme, skip=skip, calibration=samples())
