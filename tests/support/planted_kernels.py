"""Kernels that tests add to a backend, most of them with a fault."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from riffle8.backends import Backend
from riffle8.backends.kernel import Kernel
from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.ops.definition import forget_plans
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class Tile:
    rows: int


class Planted(Kernel):
    """Runs `body(reference, operands)`, where `reference(operands)` would be right."""

    solves = LinearProblem

    def __init__(self, body=None, tiles=lambda m: [1]):
        self.body = body or (lambda reference, operands: reference(operands))
        self.tiles, self.launched = tiles, []

    def declines(self, problem):
        return None

    def default_config(self, problem):
        return self.configs(problem)[0]

    def configs(self, problem):
        return [Tile(rows) for rows in self.tiles(problem.m)]

    def prepare(self, problem, config, device):
        reference = ReferenceLinear().prepare(problem, None, device)

        def launch(operands):
            self.launched.append(config)
            self.body(reference, operands)

        return launch


@contextlib.contextmanager
def plant(kernel, device="cpu", *, first=False):
    """Make `kernel` one of the general backend of `device`, under the name "BACKEND.planted"."""
    host, own = "cpu" if device == "cpu" else "gpu", Backend.kernels.fget
    kernel.name = f"{host}.planted"

    def kernels(backend):
        if backend.name != host:
            return own(backend)
        return (kernel, *own(backend)) if first else (*own(backend), kernel)

    forget_plans()
    try:
        with (
            mock.patch.object(Backend, "kernels", property(kernels)),
            mock.patch("riffle8.ops.safety_net.needs_trial", return_value=False),
        ):
            yield kernel
    finally:
        forget_plans()


def fixed_times(microseconds):
    """In place of the clock, `microseconds(name, config)` says how long each contender takes."""

    def time_in_turns(batches, rounds):
        return {
            each: [microseconds(each.name, each.candidate and each.candidate.config)]
            for each in batches
        }

    return mock.patch("riffle8.tools.profile.time_in_turns", time_in_turns)


def beside(tensor, offset):
    """The element that lies `offset` elements from the start of `tensor`, wherever that is."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)
