"""What the GPU benchmarks share. They time as `riffle8 profile` does."""

from statistics import geometric_mean

import torch

from riffle8.tools.timing import copies_to_rotate, graph_microseconds

__all__ = ["LLAMA_3_8B", "copies_to_rotate", "describe_gpu", "geometric_mean", "graph_microseconds"]

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # (N, K)


def describe_gpu() -> str:
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
