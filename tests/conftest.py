import contextlib
import functools
import importlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.cli import main
from riffle8.runtime import capture, cpu_graph
from tests.support import (
    CDNA,
    DEVICES,
    Target,
    arm_core,
    core_builds,
    every_target,
    installed_cores,
    use_core,
)
from tests.support.amd_emulator import emulate
from tests.support.older_gpus import OLDER_GPUS, run_as

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-isas",
        action="store_true",
        help="also test the instruction sets that this processor lacks; AVX-512 is built from AVX2",
    )
    parser.addoption(
        "--emulate-gpu",
        choices=CDNA,
        help="run only the tests that take a `target`, on this GPU's backends, emulated",
    )
    parser.addoption(
        "--as-gpu", choices=OLDER_GPUS, help="run an older NVIDIA GPU's builds on this one"
    )
    parser.addoption(
        "--emulate-arm",
        action="store_true",
        help="run only the tests that take a `target` or `native`, on Arm's sets under qemu",
    )
    parser.addoption("--matrix", action="store_true", help="also run the tests marked `matrix`")
    parser.addoption("--sweep", action="store_true", help="also run the tests marked `sweep`")


def pytest_configure(config):
    if arch := config.getoption("--as-gpu"):
        run_as(arch)
    on_gpu = torch.cuda.is_available() or config.getoption("--emulate-gpu")
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=12 if on_gpu else 100,  # there, each new row length compiles a kernel
        suppress_health_check=[
            HealthCheck.function_scoped_fixture,
            HealthCheck.differing_executors,
        ],
    )
    settings.load_profile("seeded")
    config.addinivalue_line("markers", "matrix: takes long, so only `make test-matrix` runs it")
    config.addinivalue_line("markers", "sweep: exhaustive, so only `make test-sweep` runs it")
    config.addinivalue_line("markers", "releases: also run under the oldest and the newest Triton")
    # Otherwise the next kernel would quietly take the tests in its place.
    config.addinivalue_line("filterwarnings", r"error:riffle8's [\w.]+ failed its trial")


def pytest_report_header():
    with contextlib.suppress(ImportError):
        return f"torch {torch.__version__}, Triton {importlib.import_module('triton').__version__}"


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--emulate-gpu"):
            return "target" in item.fixturenames
        if config.getoption("--emulate-arm"):
            return {"target", "native"} & set(item.fixturenames)
        slow = (name for name in ("matrix", "sweep") if item.get_closest_marker(name))
        return all(config.getoption(f"--{name}") for name in slow)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("core") and (reason := core.why_missing()):
            item.add_marker(pytest.mark.skip(reason=f"the native core {reason}"))


def _marked(value, device, name):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] if device == "cuda" else [])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """The user's tuning cache would change which kernels run, and must not be written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIFFLE8_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_generate_tests(metafunc):
    targets = every_target()
    if metafunc.config.getoption("--emulate-isas"):
        targets += [Target("cpu", "cpu", each.name) for each in core_builds.emulated_sets()]
    if metafunc.config.getoption("--emulate-arm"):
        targets = [Target("cpu", "cpu", isa) for isa in arm_core.PROCESSORS]
    if "native" in metafunc.fixturenames:
        metafunc.parametrize("native", [each.isa for each in targets if each.isa], indirect=True)
    if arch := metafunc.config.getoption("--emulate-gpu"):
        targets = [Target(backend, "cpu", emulated=arch) for backend in ("cdna", "gpu")]
    if "target" in metafunc.fixturenames:
        params = [_marked(each, each.device, str(each)) for each in targets]
        metafunc.parametrize("target", params, indirect=True)


@pytest.fixture(scope="session")
def cores(request, tmp_path_factory):
    """The native core for each instruction set that the tests run on, by name."""
    if request.config.getoption("--emulate-arm"):
        with arm_core.emulated_cores(tmp_path_factory.mktemp("arm")) as found:
            yield found
        return
    found = installed_cores()
    if request.config.getoption("--emulate-isas"):
        folder = tmp_path_factory.mktemp("emulated")
        core_builds.build(folder, core_builds.emulated_sets())
        found |= {each.isa: each for each in core_builds.load(folder)}
    yield found


@pytest.fixture
def native(request, cores):
    """Each instruction set of the native core, in force for the test."""
    with use_core(cores[request.param]):
        yield cores[request.param]


@pytest.fixture
def target(request, cores):
    """Each backend that this machine can run, in force for the test.

    The CPU's comes once for each instruction set, and once without the native core.
    """
    target = request.param
    with contextlib.ExitStack() as stack:
        if target.emulated:
            stack.enter_context(emulate(target.emulated))
        stack.enter_context(r8.use_backend(target.backend))
        if target.backend == "cpu":
            stack.enter_context(use_core(cores[target.isa] if target.isa else "is set aside"))
        yield target


@pytest.fixture
def on_cpu(target):
    """`target`, for an operation that has no GPU kernel."""
    if target.device != "cpu" or target.emulated:
        pytest.skip("has no GPU kernel")
    return target


@pytest.fixture
def riffle8(monkeypatch, capsys):
    """Runs the command, and gives its status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["riffle8", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(params=CDNA)
def amd(request):
    """Each emulated AMD GPU, on which CPU tensors lie for the length of the test."""
    pytest.importorskip("triton")
    with emulate(request.param) as device:
        yield device


@pytest.fixture(params=[_marked(each, each, each) for each in DEVICES])
def device(request):
    return request.param


@pytest.fixture
def graphs(monkeypatch):
    """Counts captures and replays, on a GPU and on a CPU."""
    counts = SimpleNamespace(captured=0, replayed=0)

    def counting(real, *arguments):
        replay = real(*arguments)
        counts.captured += 1

        def counted():
            counts.replayed += 1
            return replay()

        return counted

    for module in (capture, cpu_graph):
        monkeypatch.setattr(module, "capture", functools.partial(counting, module.capture))
    return counts
