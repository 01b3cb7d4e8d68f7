"""From timed runs to ratios, as Markdown tables and as a plot."""

from __future__ import annotations

import csv
import math
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from peers import DEFAULT_OPEN_MPI

OURS = "accl-peer"
OURS_SHARED = "accl-peer-shared-buffers"
SHARED_GROUP = "shm, shared buffers"


class Run(NamedTuple):
    """One contestant's figure for one cell, in one run."""

    transport: str
    op: str
    ranks: int
    bytes: int
    name: str
    median_us: float

    @staticmethod
    def read(row: dict[str, str]) -> Run:
        return Run(
            row["transport"], row["op"], int(row["ranks"]), int(row["bytes"]), row["name"], float(row["median_us"])
        )


@dataclass
class Cell:
    """Our time in one cell, and the peers' by name."""

    group: str
    op: str
    ranks: int
    size: int
    ours: float
    peers: dict[str, float]

    @property
    def best(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best] / self.ours


def load(path: Path) -> list[Run]:
    with path.open(newline="") as file:
        return [Run.read(row) for row in csv.DictReader(file)]


def save(runs: list[Run], path: Path) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Run._fields, *runs])


def cells(runs: list[Run]) -> dict[str, list[Cell]]:
    """The cells that both sides ran, by group."""
    times: dict[tuple[str, str, int, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        times[run.transport, run.op, run.ranks, run.bytes][run.name].append(run.median_us)
    groups: dict[str, list[Cell]] = defaultdict(list)
    for (transport, op, ranks, size), by_name in sorted(times.items()):
        theirs = {name: median(figures) for name, figures in by_name.items() if not name.startswith(OURS)}
        for name, group in ((OURS, transport), (OURS_SHARED, SHARED_GROUP)):
            if theirs and name in by_name:
                groups[group].append(Cell(group, op, ranks, size, median(by_name[name]), theirs))
    return dict(sorted(groups.items()))


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def table(rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def tables(groups: dict[str, list[Cell]]) -> str:
    """Each cell as our microseconds and its ratio, then the means and the worst cells."""
    parts, summary = [], [["Work", "Cells", "Mean against the best peer", "Against default Open MPI", "Cells under 1"]]
    worst = [["Work", "Call", "Ranks", "Size", "Ours, us", "Best peer, us", "Ratio"]]
    for name, group in groups.items():
        sizes = sorted({cell.size for cell in group} - {0}) or [0]
        rows: dict[tuple[str, int], list[str]] = {(cell.op, cell.ranks): [""] * len(sizes) for cell in group}
        for cell in group:
            text = f"{cell.ours:.3g}" if cell.ours < 1000 else f"{cell.ours:.0f}"
            rows[cell.op, cell.ranks][sizes.index(cell.size or sizes[0])] = f"{text} ({cell.ratio:.2f})"
        body = [[op, str(ranks), *row] for (op, ranks), row in rows.items()]
        parts += [f"### {name}", table([["Call", "Ranks", *map(size_name, sizes)], *body])]
        default = [cell.peers[DEFAULT_OPEN_MPI] / cell.ours for cell in group if DEFAULT_OPEN_MPI in cell.peers]
        means = [
            f"{geometric_mean(ratios):.2f}" if ratios else "" for ratios in ([cell.ratio for cell in group], default)
        ]
        summary.append([name, str(len(group)), *means, str(sum(cell.ratio < 1 for cell in group))])
        for cell in sorted(group, key=lambda cell: cell.ratio)[:4]:
            figures = [f"{cell.ours:.2f}", f"{cell.peers[cell.best]:.2f} ({cell.best})", f"{cell.ratio:.2f}"]
            worst.append([name, cell.op, str(cell.ranks), size_name(cell.size), *figures])
    return "\n\n".join([*parts, "### Means", table(summary), "### Worst cells", table(worst)])


def plot(groups: dict[str, list[Cell]]) -> str:
    """A row for each group and call, with a dot at each cell's ratio on a logarithmic axis."""
    rows = sorted({(name, cell.op) for name, group in groups.items() for cell in group})
    everything = [cell for group in groups.values() for cell in group]
    colours = dict(zip(sorted({cell.ranks for cell in everything}), ["#0072b2", "#e69f00", "#009e73", "#cc79a7"] * 64))
    low = math.floor(math.log2(min(0.99, *(cell.ratio for cell in everything))))
    high = math.ceil(math.log2(max(2, *(cell.ratio for cell in everything))))
    bottom = 50 + 24 * len(rows)

    def x(ratio: float) -> float:
        return round(220 + 520 * (math.log2(ratio) - low) / (high - low), 1)

    shapes = [
        '<text x="10" y="20" font-weight="bold">How many times faster than the best MPI; a dot for each size</text>'
    ]
    for ratio in (2.0**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{x(ratio)} 36V{bottom}" stroke="{"#000" if ratio == 1 else "#ddd"}"/>')
        shapes.append(f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for index, (ranks, colour) in enumerate(colours.items()):
        shapes.append(f'<text x="{520 + 60 * index}" y="20" fill="{colour}">{ranks} ranks</text>')
    for index, (name, op) in enumerate(rows):
        y = 56 + 24 * index
        shapes.append(f'<text x="210" y="{y + 4}" text-anchor="end">{escape(name)}: {escape(op)}</text>')
        for cell in (cell for cell in groups[name] if cell.op == op):
            shapes.append(f'<circle cx="{x(cell.ratio)}" cy="{y}" r="4" fill="{colours[cell.ranks]}" opacity=".75"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {bottom + 26}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
