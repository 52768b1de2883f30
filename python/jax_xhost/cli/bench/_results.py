"""What the measuring processes report. Plain data, since it crosses a pipe and ends up as JSON."""

from typing import Any, NotRequired, TypedDict

from jax_xhost.cli.bench._spread import Figure

# "method", then the figures that the workload has, in seconds and bytes; or "method" and "skipped".
Row = dict[str, Any]


class Result(TypedDict):
    """Rows that were measured in turns, in the same processes."""

    workload: str
    title: str
    transport: str
    rows: list[Row]
    # Named figures that follow from the rows, most of them ratios. Withheld ones are absent.
    ratios: dict[str, float]
    # For each ratio, withheld or not: "low", "high", "rounds" and "withheld", as in `Figure`.
    spreads: dict[str, dict[str, Any]]
    # The share of process 0's machine that a hypervisor gave to others meanwhile.
    stolen: NotRequired[float]


def result(
    workload: str, title: str, transport: str, rows: list[Row], figures: dict[str, Figure]
) -> Result:
    return Result(
        workload=workload,
        title=title,
        transport=transport,
        rows=rows,
        ratios={name: figure.median for name, figure in figures.items() if not figure.withheld},
        spreads={
            name: {"low": low, "high": high, "rounds": rounds, "withheld": withheld}
            for name, (low, _, high, rounds, withheld) in figures.items()
        },
    )


def skipped(method: str, reason: object) -> Row:
    return {"method": method, "skipped": str(reason)}
