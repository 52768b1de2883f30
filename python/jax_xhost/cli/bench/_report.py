"""Prints results as they arrive, and their ratios at the end."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from jax_xhost.cli._arguments import MIB, format_time, table
from jax_xhost.cli.bench._options import AGAINST
from jax_xhost.cli.bench._results import Result, Row
from jax_xhost.cli.bench._spread import FEWEST_ROUNDS

# Each column's heading, the field that a row must have for it, and how to show it.
_COLUMNS: list[tuple[str, str, Callable[[Row], str]]] = [
    ("p50", "p50", lambda row: format_time(row["p50"])),
    ("p99", "p99", lambda row: format_time(row["p99"])),
    ("GB/s", "p50", lambda row: f"{row['bytes'] / row['p50'] / 1e9:.3f}"),
    ("per leaf", "per_leaf", lambda row: format_time(row["per_leaf"])),
    ("one pair", "pair_rate", lambda row: f"{row['pair_rate']:,.0f}/s"),
    ("all pairs", "crowd_rate", lambda row: f"{row['crowd_rate']:,.0f}/s"),
    ("step", "step", lambda row: format_time(row["step"])),
    ("steps", "steps", lambda row: f"{row['steps']}, at most {row['most_steps']}"),
    ("programs", "programs", lambda row: f"{row['programs']}, then {row['later_programs']}"),
    ("held, p50", "hold_p50", lambda row: format_time(row["hold_p50"])),
    ("held, p99", "hold_p99", lambda row: format_time(row["hold_p99"])),
    ("threads", "added_threads", lambda row: f"+{row['added_threads']}"),
    ("spread", "spread", lambda row: f"{row['spread']:.0%}"),
    ("samples", "samples", lambda row: str(row["samples"])),
    ("first call", "first", lambda row: format_time(row["first"])),
    ("compiling", "compiling", lambda row: format_time(row["compiling"])),
    ("sender", "sender_growth", lambda row: f"+{row['sender_growth'] / MIB:.1f} MiB"),
    ("receiver", "receiver_growth", lambda row: f"+{row['receiver_growth'] / MIB:.1f} MiB"),
    ("first peak", "first_growth", lambda row: f"+{row['first_growth'] / MIB:.1f} MiB"),
    ("reallocated", "reallocated", lambda row: str(row["reallocated"])),
    ("wrong", "wrong", lambda row: str(row["wrong"])),
]

_NOTABLE_THEFT = 0.05
_WITHHELD = {
    "too few": f"a ratio needs --rounds {FEWEST_ROUNDS} or more.",
    "too wide": "the rounds disagree. Raise --rounds or --seconds, or use a quieter machine.",
}


class Report:
    def __init__(self, header: dict[str, str], expected: int) -> None:
        self.header = header
        self.results: list[Result] = []
        self._explained: set[tuple[str, str]] = set()
        for name, value in header.items():
            print(f"{name:<10}{value}", flush=True)
        self._bar = tqdm(total=expected, unit="table", leave=False, disable=None)

    def add(self, result: Result) -> None:
        self.results.append(result)
        rows = [row for row in result["rows"] if "skipped" not in row]
        columns = [column for column in _COLUMNS if any(column[1] in row for row in rows)]
        cells = [["", *(heading for heading, _, _ in columns)]]
        for row in rows:
            cells.append(
                [row["method"], *(show(row) if f in row else "" for _, f, show in columns)]
            )
        lines = ["", f"{result['title']}, over {result['transport']}", *table(cells)]
        for row in result["rows"]:
            if "skipped" in row and (key := (row["method"], row["skipped"])) not in self._explained:
                self._explained.add(key)
                lines.append(f"  {row['method']} is skipped: {row['skipped']}")
        if (stolen := result.get("stolen", 0)) >= _NOTABLE_THEFT:
            lines.append(f"  The hypervisor withheld {stolen:.0%} of the processor time.")
        tqdm.write("\n".join(lines))
        sys.stdout.flush()
        self._bar.update()

    def note(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        """Prints the ratios of all that was measured."""
        self._bar.close()
        compared = [["", "over", "against", "speed", "quartiles"]]
        others = []
        for result in self.results:
            where = [result["title"], result["transport"]]
            for name in result["spreads"] | result["ratios"]:
                if name in AGAINST:
                    compared.append([*where, name, *_figure(result, name, "x")])
                    where = ["", ""]
                else:
                    others.append([*where, name, *_figure(result, name, "")])
        if compared[1:]:
            print("\nSpeed of xhost as a multiple of each. JAX is the fastest of JAX's own ways.")
            print(*table(compared, left=3), sep="\n")
        if others:
            print("\nOther ratios, and their quartiles", *table(others, left=3), sep="\n")
        reasons = {s["withheld"] for result in self.results for s in result["spreads"].values()}
        for reason, advice in _WITHHELD.items():
            if reason in reasons:
                print(f"\n{reason}: {advice}")

    def wrong_elements(self) -> int:
        return sum(row.get("wrong", 0) for result in self.results for row in result["rows"])

    def as_json(self) -> dict[str, Any]:
        return {"header": self.header, "results": self.results}


def _figure(result: Result, name: str, unit: str) -> list[str]:
    """Two cells: the figure or why there is none, and its quartiles."""
    if (spread := result["spreads"].get(name)) is None:
        return [f"{result['ratios'][name]:g}", ""]
    quartiles = f"{spread['low']:.2f} to {spread['high']:.2f}"
    return [
        spread["withheld"] or f"{result['ratios'][name]:.2f}{unit}",
        quartiles if spread["rounds"] >= FEWEST_ROUNDS else "",
    ]
