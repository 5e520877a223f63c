"""Running `riffle8 serve` on loopback, in a process of its own."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import time


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def served(model, *options):
    """Yields the server's port, once it listens."""
    port = free_port()
    command = [sys.executable, "-m", "riffle8", "serve", model, "--port", port, *options]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            _wait_for(server, port)
            yield port
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(30)
            finally:
                server.kill()
                log.seek(0)
                print(log.read())  # pytest shows it if the test fails


def _wait_for(server, port):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise RuntimeError("the server did not start")
