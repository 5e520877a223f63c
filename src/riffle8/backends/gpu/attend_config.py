"""How one token's attention is shared out among programs, and how each walks its keys."""

from dataclasses import dataclass, replace

from riffle8.backends.gpu.rotary import Turning
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.pages import PAGE_TOKENS
from riffle8.problem import AttendProblem

TILE_ROWS = 16  # the fewest that a matrix instruction takes
_MOST_SPLITS = 64


@dataclass(frozen=True)
class AttendConfig:
    block: int  # tokens at a time; it divides a page
    warps: int
    stages: int
    early: int  # how many blocks are fetched while the projection is still being computed
    splits: int = 1  # the most programs for one key head of one sequence
    fewest_blocks: int = 1  # for a split; fewer would save less than adding the parts costs


def candidate_configs(problem: AttendProblem) -> list[AttendConfig]:
    """The default first."""
    hardware, teams = problem.hardware, count_teams(problem)
    element_bytes = 1 if problem.quantized else problem.rotary.dtype.itemsize
    token_bytes = 2 * turning_of(problem).lanes * element_bytes

    def fitted(tokens: int, warps: int, stages: int, early: int) -> AttendConfig:
        stages = stages if hardware.vendor == "nvidia" else 1
        room = 1 << (hardware.shared_memory // (stages + 1)).bit_length() - 1
        block = max(min(tokens, room // token_bytes), 16)
        fitting = max(min(hardware.shared_memory // (block * token_bytes) - 1, stages), 1)
        return AttendConfig(block, warps * 32 // hardware.lanes, fitting, early)

    def split(config: AttendConfig, per_processor: int, fewest_tokens: int) -> AttendConfig:
        splits = min(max(per_processor * hardware.processors // teams, 1), _MOST_SPLITS)
        fewest = ceil_div(fewest_tokens, config.block)
        return replace(config, splits=splits, fewest_blocks=fewest)

    # A few programs are waited for, so each wants its first keys early and many threads. Many
    # are bound by memory, and want two rounds of three on a processor, which evens out padding.
    eager = fitted(PAGE_TOKENS, 8, 2, 1) if token_bytes <= 512 else fitted(32, 4, 3, 1)
    few, many = split(eager, 1, 1), split(fitted(64, 4, 3, 0), 6, 384)
    return [few, many] if 2 * teams <= hardware.processors else [many, few]


def register_limit(problem: AttendProblem, config: AttendConfig) -> int | None:
    """Left alone, ptxas spills to fit a fifth program of narrow 16-bit heads on a processor."""
    is_16_bit = problem.rotary.dtype.itemsize == 2 and not problem.quantized
    return 128 if is_16_bit and turning_of(problem).lanes <= 64 and config.warps == 4 else None


def turning_of(problem: AttendProblem) -> Turning:
    turning = Turning.of(problem.rotary)  # an INT8 matrix instruction takes 32 elements at least
    return replace(turning, lanes=max(turning.lanes, 32)) if problem.quantized else turning


def count_teams(problem: AttendProblem) -> int:
    heads = problem.rotary.heads
    return problem.rotary.batch * heads.key_heads * ceil_div(heads.group, TILE_ROWS)


def kept_rows_of(problem: AttendProblem) -> int:
    return min(next_power_of_two(problem.rotary.heads.group), TILE_ROWS)
