"""Loading a float checkpoint whole, and quantizing it with the help of a text."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import Progress, find_folder
from riffle8.checkpoints.source import Source
from riffle8.convert.quantize_model import quantize_model
from riffle8.convert.scheme import Scheme
from riffle8.integrations.load import load
from riffle8.tools.tasks import check_takes_text, running_on_text, with_decoder_inputs


def load_calibrated(
    name: Source,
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
    check_takes_text(type(model))
    samples = [with_decoder_inputs(model, {"input_ids": window}) for window in windows]
    with torch.no_grad(), running_on_text(model):
        model(**{name: each.to(device) for name, each in samples[0].items()})
    runs = itertools.count(1)
    # Each sample runs twice, and the first a few times more.
    total = 2 * len(samples)
    with model.register_forward_hook(lambda *_: progress(min(next(runs), total), total)):
        return quantize_model(model, scheme, skip=skip, calibration=samples)
