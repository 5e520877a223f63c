"""These tests run vLLM and SGLang for real. `make test-engines` installs both and runs them."""

import importlib.util
import tempfile
from pathlib import Path

import pytest

INSTALLED = [name for name in ("vllm", "sglang") if importlib.util.find_spec(name)]
collect_ignore_glob = [f"test_{name}*.py" for name in ("vllm", "sglang") if name not in INSTALLED]
if not INSTALLED:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def hosts(request):
    """Those of the chosen tests. They import their engines side by side."""
    from tests.engines.environment import engine_environment
    from tests.engines.host import Host

    # Not under pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as root:
        found = {}
        try:
            for name in INSTALLED:
                if not any(name in item.nodeid for item in request.session.items):
                    continue
                (folder := Path(root, name)).mkdir()
                found[name] = Host(name, engine_environment(folder), folder)
            yield found
        finally:
            for each in found.values():
                each.close()


@pytest.fixture(scope="session", params=INSTALLED)
def host(request, hosts):
    return hosts[request.param]


@pytest.fixture(scope="session")
def vllm(hosts):
    return hosts["vllm"]


@pytest.fixture(scope="session")
def sglang(hosts):
    return hosts["sglang"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.engines.models import Models

    return Models(tmp_path_factory.mktemp("models"))
