"""Engines in processes of their own, forked from one that has already made the slow imports.

`python -m tests.engines.host ENGINE ADDRESS` is that process; `Host` is the tests' side of it.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import cloudpickle

from tests.engines.drivers import DRIVERS

_PATIENCE = 600  # seconds, for any one call


class EngineError(Exception):
    """It holds the engine's log, in which a worker's own error stands."""


class Remote:
    """One forked process. A driver's methods can be called on it once `start` has made one."""

    def __init__(self, connection, log):
        self._connection, self._log = connection, log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def run(self, function):
        """What `function(driver)` gives there."""
        self._connection.send_bytes(cloudpickle.dumps(function))
        try:
            if not self._connection.poll(_PATIENCE):
                raise TimeoutError(self.log)
            failed, answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            failed, answer = True, "the process has ended"
        if failed:
            raise EngineError(f"{self.log}\n{answer}")
        return answer

    def __getattr__(self, method):
        return lambda *args: self.run(lambda driver: getattr(driver, method)(*args))


class Host:
    def __init__(self, engine, environment, folder):
        self.engine, self._folder = engine, folder
        self._address = str(folder / "host")
        command = [sys.executable, "-m", __name__, engine, self._address]
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        self._is_ready = False

    def close(self):
        self._process.kill()
        self._process.communicate()

    @contextlib.contextmanager
    def process(self, **variables):
        """A fresh process, in which the engine is imported but not started."""
        while not self._is_ready:
            line = self._process.stdout.readline()
            assert line, f"{self.engine} could not be imported"
            self._is_ready = line == b"ready\n"
        with (
            tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log") as log,
            Client(self._address) as connection,
        ):
            connection.send((log.name, variables))
            group, remote = connection.recv(), Remote(connection, Path(log.name))
            try:
                yield remote
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)  # with its workers
                print(remote.log)  # pytest shows it if the test fails

    @contextlib.contextmanager
    def start(self, model, variables=None, **options):
        with self.process(**variables or {}) as remote:
            engine = self.engine
            remote.run(lambda _: _start(engine, model, options))
            yield remote


_driver = None


def _start(engine, model, options):
    global _driver
    _driver = DRIVERS[engine](model, **options)


def _answer(connection):
    os.setsid()
    faulthandler.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log, variables = connection.recv()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(variables)
    connection.send(os.getpid())
    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv_bytes()
            try:
                answer = False, pickle.loads(request)(_driver)
            except Exception:
                answer = True, traceback.format_exc()
            connection.send_bytes(pickle.dumps(answer))
    os.killpg(0, signal.SIGKILL)  # the tests have gone


def serve(engine, address):
    DRIVERS[engine].import_engine()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(address) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept() as connection:
                if os.fork() == 0:
                    _answer(connection)


if __name__ == "__main__":
    from tests.engines import host  # under the name by which pickles know it

    host.serve(*sys.argv[1:])
