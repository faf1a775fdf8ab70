"""Rows in coterie-bench's form, each with the turn and the job that it came from."""

import json
import statistics
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def summarise(row: Row) -> Row:
    """A peer prints its samples, where coterie-bench prints their median and range."""
    if "samples" not in row:
        return row
    samples = row.pop("samples")
    value, least, most = (float(f"{pick(samples):.4g}") for pick in (statistics.median, min, max))
    return row | {"value": value, "min": least, "max": most, "n": len(samples)}


def load(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict) or not {"peer", "workload", "bytes", "ranks", "value", "unit", "turn"} <= set(row):
            raise ValueError(f"line {number} of {path} is not a row of a comparison")
        rows.append(row)
    return rows


def select(rows: list[Row], peer: str, workload: str) -> list[Row]:
    """Bandwidths only repeat the times, so they are left out, as are rows with no value."""
    named = (row for row in rows if (row["peer"], row["workload"]) == (peer, workload))
    return [row for row in named if row["unit"] != "GB/s" and row["value"] is not None]


def shapes(rows: list[Row]) -> list[tuple[int, int]]:
    """The numbers of ranks and the sizes that occur, in order. No size counts as 0."""
    return sorted({(row["ranks"], row["bytes"] or 0) for row in rows})


def by_turn(rows: list[Row], shape: tuple[int, int], field: str = "value") -> dict[int, float]:
    return {row["turn"]: row[field] for row in rows if (row["ranks"], row["bytes"] or 0) == shape}


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure_text(value: float, unit: str) -> str:
    if unit == "us" and value >= 10_000:
        value, unit = value / 1000, "ms"
    return f"{number_text(value)} {unit.replace('us', 'µs')}"


def markdown(lines: list[list[str]]) -> str:
    """A table with its columns lined up. The first line is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)
