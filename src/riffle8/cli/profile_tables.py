"""A profile's JSON form, as text."""

from typing import Any

from riffle8.tools.profile.results import label

_VERDICTS = {"wrong": "WRONG", "unbuilt": "not built", "refused": "refused"}


def heading(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return (
        f"{report['device']}; {versions}\n"
        "roofline ({source}): {gb_per_second:.0f} GB/s, {tflops_8_bit:.4g} TFLOPS in 8 bits, "
        "{tflops_16_bit:.4g} in 16".format(**report["roofline"])
    )


def table(problem: dict[str, Any]) -> str:
    notes = [name.replace("_", " ") for name in ("zero_point", "fast_accum") if problem[name]]
    if problem["bias_dtype"]:
        notes.append("bias")
    if problem["quantizer"]:
        notes.append(f"from {problem['x_dtype']}, by {problem['quantizer']} unless fused")
    lines = [
        "; ".join((problem["problem"], *notes)),
        f"{'us':>11} {'TFLOPS':>8} {'GB/s':>7} {'roofline':>8} {'/ best':>7}",
    ]
    rows, best = (*problem["kernels"], *problem["peers"]), problem["best"]
    for row in (each for each in rows if each["status"] == "ok"):
        decimals = 1 if row["tflops"] >= 1 else 4
        ratio = best and row["microseconds"] / best["microseconds"]
        lines.append(
            f"{row['microseconds']:11.2f} {row['tflops']:8.{decimals}f} "
            f"{row['gb_per_second']:7.1f} {row['roofline_share']:8.0%} {cell(ratio, 7)}  "
            + label(row)
        )
    for row in (each for each in rows if each["status"] != "ok"):
        lines.append(f"{_VERDICTS[row['status']]:>11}  {label(row)}: {row['reason']}")
    lines += ("   declined  {name}: {reason}".format(**each) for each in problem["declined"])
    if ratio := problem["untuned_over_best"]:
        lines.append(f"untuned / best: {ratio:.2f}")
    return "\n".join(lines)


def summary(problems: list[dict[str, Any]]) -> str:
    """One line for each problem of a sweep."""
    rows = [
        {
            "untuned": each["untuned"] and each["untuned"]["microseconds"],
            "best": each["best"] and each["best"]["microseconds"],
            "ratio": each["untuned_over_best"],
            **{peer["name"]: peer["microseconds"] for peer in each["peers"]},
        }
        for each in problems
    ]
    widths = {name: max(len(name), 8) + 2 for row in rows for name in row}
    header = "".join(name.rjust(width) for name, width in widths.items())
    lines = ["Microseconds a call:", f"{'M':>6} {'N':>6} {'K':>6}{header}"]
    for problem, row in zip(problems, rows, strict=True):
        cells = "".join(cell(row.get(name), width) for name, width in widths.items())
        lines.append("{m:6} {n:6} {k:6}".format(**problem) + cells)
    return "\n".join(lines)


def cell(number: float | None, width: int) -> str:
    return ("-" if number is None else f"{number:.2f}").rjust(width)
