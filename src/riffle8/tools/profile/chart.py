"""A picture of a profile, drawn from its JSON form."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from riffle8.tools.profile.results import label

_OURS, _PEERS = "#0b7285", "#9aa5b1"
_PEER_COLOURS = ("#495057", "#e8590c", "#9c36b5", "#5c940d")


def check_can_draw(path: Path) -> None:
    """Raise now what `draw` would raise after all the measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ValueError("a chart needs matplotlib: pip install 'riffle8[plot]'") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"a chart's name must end in .png, .svg, .pdf or the like, got {path}")


def draw(report: dict[str, Any], path: Path) -> None:
    """One panel a shape: each candidate's time for one M, or the speed-up over several."""
    from matplotlib.figure import Figure

    shapes = defaultdict(list)
    for problem in report["problems"]:
        shapes[problem["n"], problem["k"]].append(problem)
    is_sweep = any(len(problems) > 1 for problems in shapes.values())
    columns = min(len(shapes), 2 if is_sweep else 1)
    rows = math.ceil(len(shapes) / columns)
    bars = max(len(each["kernels"]) + len(each["peers"]) for each in report["problems"])
    size = (6.5 * columns, 4.0 * rows) if is_sweep else (10.0, (1.4 + 0.28 * bars) * rows)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(report["device"])
    for index, ((n, k), problems) in enumerate(shapes.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{problems[0]['w_dtype']}, N = {n}, K = {k}", fontsize="medium")
        if is_sweep:
            _draw_speedups(axes, sorted(problems, key=lambda each: each["m"]))
        else:
            _draw_times(axes, problems[0])
    # The panels draw the same lines.
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.savefig(path, dpi=110)


def _draw_times(axes: Any, problem: dict[str, Any]) -> None:
    timed = [each for each in (*problem["kernels"], *problem["peers"]) if each["status"] == "ok"]
    colours = [_OURS if "config" in each else _PEERS for each in timed]
    bars = axes.barh(range(len(timed)), [each["microseconds"] for each in timed], color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
    axes.set_yticks(range(len(timed)), map(label, timed), fontsize="small")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.axvline(problem["ideal_microseconds"], color="black", linestyle=":", label="roofline")
    axes.set_xlabel(f"microseconds a call, M = {problem['m']}")


def _draw_speedups(axes: Any, problems: list[dict[str, Any]]) -> None:
    def time(row: dict[str, Any] | None) -> float:
        return (row and row["microseconds"]) or math.nan

    def line(name: str, times: list[float], **style: Any) -> None:
        if not all(map(math.isnan, times)):
            speedups = [base / each for base, each in zip(baseline, times, strict=True)]
            axes.plot(sizes, speedups, label=name, **style)

    sizes = [each["m"] for each in problems]
    peers = [{row["name"]: row for row in each["peers"]} for each in problems]
    baseline = [time(each["bf16"]) for each in peers]
    line("roofline", [each["ideal_microseconds"] for each in problems], color="black", ls=":")
    line("riffle8, untuned", [time(each["untuned"]) for each in problems], color=_OURS, marker="o")
    line("riffle8, best", [time(each["best"]) for each in problems], color=_OURS, ls="--")
    for name, colour in zip(peers[0], _PEER_COLOURS, strict=False):
        # A legend leaves out names that start with an underscore.
        shown = f"torch.{name}" if name.startswith("_") else name
        line(shown, [time(each.get(name)) for each in peers], color=colour, linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, map(str, sizes))
    axes.set(xlabel="M", ylabel="speed relative to bf16", ylim=(0, None))
