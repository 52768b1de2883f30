"""What the measuring processes report. Plain data, since it crosses a pipe and ends up as JSON."""

from typing import Any, NotRequired, TypedDict

# "method", then the figures that the workload has, in seconds and bytes; or "method" and "skipped".
Row = dict[str, Any]


class Result(TypedDict):
    """Rows that were measured in turns, in the same processes."""

    workload: str
    title: str
    transport: str
    rows: list[Row]
    # Named figures that follow from the rows, most of them ratios.
    ratios: dict[str, float]
    # The share of process 0's machine that a hypervisor gave to others meanwhile.
    stolen: NotRequired[float]


def skipped(method: str, reason: object) -> Row:
    return {"method": method, "skipped": str(reason)}
