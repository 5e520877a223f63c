"""CUDA graphs' rules, on a CPU: a replay repeats the recorded operators on the same tensors.

Python does not run again, so whatever a real graph would wrongly freeze is frozen here too.
"""

from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from riffle8.runtime.capture import HostReadGuard
from riffle8.tracing import rehearsal


class _Recorder(HostReadGuard):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.calls.append((func, args, kwargs or {}, result))
        return result


def capture(step, device):
    with rehearsal():
        step()
    # transformers asks this before it looks at a mask's values.
    capturing = mock.patch("torch.cuda.is_current_stream_capturing", return_value=True)
    with capturing, _Recorder() as recorder:
        output = step()

    def replay():
        for func, args, kwargs, recorded in recorder.calls:
            fresh = func(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return output

    return replay
