"""Running the `riffle8` command in this process."""

import contextlib
import io
import json
import sys
from unittest import mock

import pytest

from riffle8.cli import main


def run(*arguments):
    """The status, standard output and standard error. A string may hold several arguments."""
    words = [word for each in arguments for word in (each.split() if type(each) is str else [each])]
    with (
        mock.patch.object(sys, "argv", ["riffle8", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return stop.value.code, out.getvalue(), err.getvalue()


def run_json(*arguments, status=0):
    found, out, err = run(*arguments, "--json")
    assert found == status, err
    return json.loads(out, parse_constant=pytest.fail)  # NaN and Infinity are not JSON


def assert_refused(message, *arguments):
    status, out, err = run(*arguments)
    assert status != 0
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
