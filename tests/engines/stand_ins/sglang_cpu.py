"""Lets SGLang's GPU wheel start on a CPU, where its own plain-torch attention does the work."""

import importlib.abc
import importlib.util
import multiprocessing
import sys
from unittest import mock

# Imported on the way, and never called for a text model.
_ABSENT = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if any(name == each or name.startswith(f"{each}.") for each in _ABSENT):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            is_kernel = module.__name__.startswith("sgl_kernel")
            return mock.MagicMock(side_effect=NotImplementedError(name) if is_kernel else None)

        module.__getattr__ = member


def _add_gated_shared_expert(x, gate_weight, shared, total):
    total += (x @ gate_weight).sigmoid()[:, None] * shared


def install():
    import transformers.utils

    assert not transformers.utils.is_torchvision_available()  # it remembers the answer
    sys.modules["vllm"] = None  # SGLang would borrow its compiled operators
    sys.meta_path.insert(0, _Absent())
    multiprocessing.set_start_method("fork")  # which spares each worker the imports
    multiprocessing.set_start_method = lambda *_, **__: None

    from sglang.srt.models import qwen2_moe

    qwen2_moe.fused_gate_sigmoid_mul_add = _add_gated_shared_expert  # a Triton kernel
