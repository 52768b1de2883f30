"""The size sweep as a picture: time and bandwidth against size, for each transport."""

from pathlib import Path

from matplotlib.figure import Figure

from jax_xhost.cli._arguments import format_size
from jax_xhost.cli.bench._options import CEILINGS, METHODS
from jax_xhost.cli.bench._results import Result

# Matplotlib's own ten, and one more.
_COLORS = [*(f"C{i}" for i in range(10)), "black"]


def draw(header: dict[str, str], results: list[Result], path: Path) -> None:
    sweep = [result for result in results if result["workload"] == "sweep"]
    transports = list(dict.fromkeys(result["transport"] for result in sweep))
    figure = Figure(figsize=(11, 1 + 3.5 * len(transports)), layout="constrained")
    panels = figure.subplots(len(transports), 2, squeeze=False)
    lines = {}
    for transport, (latency, bandwidth) in zip(transports, panels, strict=True):
        rows = [row for r in sweep if r["transport"] == transport for row in r["rows"]]
        rows = sorted((row for row in rows if "p50" in row), key=lambda row: row["bytes"])
        for color, method in enumerate(METHODS):
            own = [row for row in rows if row["method"] == method]
            if not own:
                continue
            style = {
                "color": _COLORS[color],
                "marker": ".",
                "linestyle": ":" if method in CEILINGS else "-",
                "linewidth": 3 if method == "xhost" else 1.3,
            }
            sizes = [row["bytes"] for row in own]
            [lines[method]] = latency.plot(sizes, [row["p50"] * 1e6 for row in own], **style)
            bandwidth.plot(sizes, [row["bytes"] / row["p50"] / 1e9 for row in own], **style)
        latency.set_title(f"Over {transport}: one-way time, median (µs)")
        bandwidth.set_title(f"Over {transport}: bandwidth (GB/s)")
        ticks = sorted({row["bytes"] for row in rows})
        for panel in latency, bandwidth:
            panel.set(xscale="log", yscale="log")
            panel.set_xticks(ticks, [format_size(tick) for tick in ticks])
            panel.minorticks_off()
            panel.grid(alpha=0.3)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(f"{header['hardware']}\n{header['devices']}; {header['network']}", fontsize=10)
    figure.savefig(path, dpi=100)
