import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import DEVICES, TARGETS

import riffle8 as r8

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # On a GPU each new row length compiles a kernel.
    max_examples=12 if torch.cuda.is_available() else 100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _marked(value, device, name):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] if device == "cuda" else [])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(
    params=[_marked(each, each.device, f"{each.backend}@{each.device}") for each in TARGETS]
)
def target(request):
    """Each backend that this machine can run, in force for the test."""
    with r8.use_backend(request.param.backend):
        yield request.param


@pytest.fixture(params=[_marked(each, each, each) for each in DEVICES])
def device(request):
    return request.param
