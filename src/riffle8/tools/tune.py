"""Profiling workloads, and keeping the verified winners in the user's tuning cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from riffle8.hardware import Capabilities, capabilities_of
from riffle8.ops import tuning
from riffle8.tools.profile import Profile, Selection, Workload, profile
from riffle8.tools.profile.candidates import find_candidates
from riffle8.tools.profile.results import Result

_WORTHWHILE = 1.03  # a smaller lead may be noise, and need not hold over a whole range of M


def tune(
    workloads: Sequence[Workload], device: torch.device, rounds: int = 7
) -> Iterator[tuple[Profile, Result | None]]:
    """Each profile with its winner, which is stored by then. None if no kernel was right."""
    hardware = capabilities_of(device)
    forms = dict.fromkeys(form for each in workloads for form in _forms(each, hardware))
    profiles = profile(list(forms), device, with_peers=False, rounds=rounds)
    return ((measured, _keep_winner(measured, device)) for measured in profiles)


def _keep_winner(measured: Profile, device: torch.device) -> Result | None:
    winner = measured.best
    if (ratio := measured.untuned_over_best) is not None and ratio < _WORTHWHILE:
        winner = measured.untuned
    if winner is not None:
        # With floats the first candidate is fused, and it is the fused problem that is settled.
        tuning.store({measured.field.candidates[0].problem: _entry(measured, winner)}, device)
    return winner


def _forms(workload: Workload, hardware: Capabilities) -> Iterator[Workload]:
    """The product of codes and, if a kernel can quantize x on the way, that of floats."""
    if not workload.from_floats:
        yield workload
        return
    yield replace(workload, x_dtype=workload.w_dtype, rotation=None)
    if find_candidates(workload, hardware, Selection()).candidates[0].is_fused:
        yield workload


def _entry(measured: Profile, winner: Result) -> tuning.Entry:
    candidate = winner.candidate
    assert candidate is not None
    if measured.field.workload.from_floats and not candidate.is_fused:
        return tuning.Entry(None, None)
    # A default is computed for each M, which serves a range better than the one for its top.
    config = None if candidate.is_default else str(candidate.config)
    return tuning.Entry(candidate.kernel.name, config)
