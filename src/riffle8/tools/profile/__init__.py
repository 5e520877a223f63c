"""Verifying and timing every kernel that can run a product, beside torch's own."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from riffle8.backends.kernel import LinearOperands, describe_error
from riffle8.hardware import capabilities_of
from riffle8.tools.profile.candidates import Candidate, Field, Selection, find_candidates
from riffle8.tools.profile.operands import Bench, check_fits, rotated
from riffle8.tools.profile.peers import find_peers
from riffle8.tools.profile.precompile import Precompiler
from riffle8.tools.profile.results import Profile, Result
from riffle8.tools.profile.roofline import Cost, Roofline, find_roofline
from riffle8.tools.profile.verify import Verifier
from riffle8.tools.profile.workload import Workload
from riffle8.tools.timing import Batch, Contender, GraphBatch, HostBatch, time_in_turns

__all__ = ["DeviceFaultError", "Profile", "Selection", "Workload", "profile"]


class DeviceFaultError(RuntimeError):
    """A kernel left the GPU unusable for the rest of this process."""


def profile(
    workloads: Sequence[Workload],
    device: torch.device,
    selection: Selection = Selection(),  # noqa: B008  (frozen)
    *,
    with_peers: bool = True,
    rounds: int = 7,
) -> Iterator[Profile]:
    """Each workload's results, as soon as it is done. Later ones compile meanwhile.

    Bad arguments raise at once, and not at the first result.
    """
    hardware = capabilities_of(device)
    if not hardware.is_gpu and hardware.vendor != "cpu":
        raise ValueError(f"riffle8 has kernels for GPUs and CPUs, not for the device {device}")
    selection.check(hardware)
    for workload in workloads:
        check_fits(workload, device)
    fields = [find_candidates(workload, hardware, selection) for workload in workloads]
    return _profile(fields, device, with_peers, rounds)


def _profile(
    fields: list[Field], device: torch.device, with_peers: bool, rounds: int
) -> Iterator[Profile]:
    hardware = capabilities_of(device)
    current = torch.cuda.device(device) if hardware.is_gpu else contextlib.nullcontext()
    with Precompiler(fields, hardware) as compiler, current:
        roofline = find_roofline(device)
        for field in fields:
            measured = _Trial(field, device, roofline).run(compiler, with_peers, rounds)
            if hardware.is_gpu:
                torch.cuda.empty_cache()  # the memory of graphs is not reused otherwise
            yield measured


class _Trial:
    """All that is measured for one workload."""

    def __init__(self, field: Field, device: torch.device, roofline: Roofline) -> None:
        self._field, self._device, self._roofline = field, device, roofline
        self._bench = Bench(field.inputs, field.product, field.workload.from_floats, device)
        self._verifier = Verifier(self._bench)
        self._operands = self._verifier.with_outputs(self._bench.operands)
        self._weights = rotated(self._operands.w, self._operands.w_scale)
        self._batches: dict[Result, Batch] = {}

    def run(self, compiler: Precompiler, with_peers: bool, rounds: int) -> Profile:
        field = self._field
        results = [self._enter(each, compiler) for each in field.candidates]
        others = list(self._enter_peers()) if with_peers else []
        # A CPU is shared with other programs, which only ever add time.
        summarize = min if self._device.type == "cpu" else statistics.median
        try:
            timed = time_in_turns(self._batches, rounds)
        except RuntimeError:
            self._check_device("a kernel that was being timed")
            raise
        for result, times in timed.items():
            result.microseconds = summarize(times)
        return Profile(field, self._roofline, results, others)

    def _enter(self, candidate: Candidate, compiler: Precompiler) -> Result:
        """Build and verify one candidate, and queue it for timing if it is right."""
        cost = Cost.of(self._field.product, self._bench.moved_bytes)
        result = Result(candidate.kernel.name, cost, candidate)
        if reason := compiler.wait_for(candidate):
            return result.ruled_out("unbuilt", reason)
        try:
            launch = candidate.kernel.prepare(candidate.problem, candidate.config, self._device)
        except Exception as error:  # compilers fail in many ways
            return result.ruled_out("unbuilt", describe_error(error))
        try:
            batch, fault = self._verify(self._bench.whole_call(launch, fused=candidate.is_fused))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._check_device(str(candidate))
            return result.ruled_out("wrong", f"raised {describe_error(error)}")
        if batch is None:
            return result.ruled_out("wrong", fault)
        self._batches[result] = batch
        return result

    def _verify(self, call: Callable[[LinearOperands], None]) -> tuple[Batch | None, str]:
        if fault := self._verifier.check_first_run(lambda: call(self._operands)):
            return None, fault
        turns = [self._operands._replace(w=w, w_scale=scale) for w, scale in self._weights]
        batch = self._batch(lambda index: call(turns[index % len(turns)]))
        # Calls that follow each other closely, as they do when timed, bring out races.
        if fault := self._verifier.check_repeat(batch.seconds):
            return None, fault
        return batch, ""

    def _enter_peers(self) -> Iterator[Result]:
        for peer in find_peers(self._bench):
            result = Result(peer.name, peer.cost)
            try:
                peer.call(0)  # a refusal must come before any capture
                self._batches[result] = self._batch(peer.call)
            except (RuntimeError, ValueError) as error:
                self._check_device(peer.name)
                result.ruled_out("refused", str(error).strip().partition("\n")[0])
            yield result

    def _batch(self, contender: Contender) -> Batch:
        if self._device.type == "cpu":
            return HostBatch(contender)
        # Whole turns through the weights, and enough calls to outweigh the graph's own launch.
        copies, least = len(self._weights), 24 if self._field.product.m <= 256 else 4
        return GraphBatch(contender, copies * max(least // copies, 1))

    def _check_device(self, culprit: str) -> None:
        if self._device.type == "cpu":
            return
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise DeviceFaultError(
                f"{culprit} brought down the GPU on {self._field.product}: {cause}"
            ) from error
