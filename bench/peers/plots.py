"""Draws the results as SVG."""

import math
from html import escape
from pathlib import Path
from statistics import median

from rows import Row, by_turn, figure_text, number_text, select, shapes, size_text
from targets import MPI_SHM, SHM, TCP, Outcome

WIDTH, LINE = 880, 17
OURS, THEIRS, MISSED, INK, FAINT = "#0072b2", "#a9b1ba", "#d55e00", "#1f2328", "#dde1e6"
NAMES = {
    SHM: "Coterie",
    TCP: "Coterie",
    "openmpi-shm": "Open MPI",
    "openmpi-default": "MPI, default",
    "openmpi-tcp": "Open MPI",
    "gloo": "Gloo",
    "raw-tcp": "raw TCP",
    "torch-rpc": "PyTorch RPC",
    "tensorflow": "TensorFlow",
    "numpy": "NumPy",
    "asio": "Asio alone",
}
PATHS = {"shared memory": [SHM, *MPI_SHM, "torch-rpc"], "TCP": [TCP, "raw-tcp", "openmpi-tcp", "gloo"]}


class Drawing:
    def __init__(self, title: str, caption: str) -> None:
        self.title = title
        self.parts: list[str] = []
        self.text(16, 26, title, size=15, bold=True)
        self.text(16, 45, caption)

    def text(self, x: float, y: float, text: str, anchor: str = "start", size: int = 12, bold: bool = False) -> None:
        style = f'text-anchor="{anchor}" font-size="{size}"' + (' font-weight="bold"' if bold else "")
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>')

    def box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self.parts.append(f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>')

    def save(self, path: Path, height: float) -> Path:
        size = f'width="{WIDTH}" height="{height:.0f}"'
        head = [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height:.0f}"',
            f' font-family="sans-serif" fill="{INK}"><title>{escape(self.title)}</title><rect {size} fill="white"/>',
        ]
        path.write_text("\n".join([*head, *self.parts, "</svg>\n"]), encoding="utf-8")
        return path


def draw_ratios(results: list[Outcome], path: Path) -> Path:
    drawing = Drawing(
        "Coterie's speed, as a multiple of the best peer's",
        "The scale is logarithmic. A black tick is the target, and an orange bar misses it.",
    )
    goals = [result.target.least_speed or 1 for result in results]
    powers = [math.log10(speed) for speed in [1, *goals, *(result.speed for result in results)]]
    lowest, highest = min(powers) - 0.05, max(powers) + 0.05
    left, right, top = 250, WIDTH - 170, 78

    def at(speed: float) -> float:
        return left + (math.log10(speed) - lowest) / (highest - lowest) * (right - left)

    for power in range(math.ceil(lowest), math.floor(highest) + 1):
        drawing.box(at(10**power), top - 3, 1, LINE * len(results) + 3, FAINT if power else THEIRS)
        drawing.text(at(10**power), top - 8, f"{10**power:g}×", "middle")
    for line, (result, goal) in enumerate(zip(results, goals, strict=True)):
        y = top + line * LINE
        start, end = sorted([at(1), at(result.speed)])
        drawing.text(left - 8, y + 11, result.label, "end")
        drawing.box(start, y + 1, max(end - start, 1), 12, OURS if result.met else MISSED)
        drawing.box(at(goal) - 1, y - 1, 2, 16, INK)
        drawing.text(right + 58, y + 11, f"{number_text(result.speed)}×", "end", bold=True)
        drawing.text(right + 66, y + 11, NAMES[result.peer])
    return drawing.save(path, top + LINE * len(results) + 14)


def draw_group(drawing: Drawing, x: float, y: float, size: int, times: dict[str, float]) -> float:
    """Bars for one size, on a scale of their own. Gives the height that they took."""
    drawing.text(x, y + 11, size_text(size), bold=True)
    for line, (peer, time) in enumerate(times.items()):
        length, top = 190 * time / max(times.values()), y + line * LINE
        drawing.text(x + 142, top + 11, NAMES[peer], "end")
        drawing.box(x + 148, top + 1, max(length, 1), 12, OURS if peer in (SHM, TCP) else THEIRS)
        drawing.text(x + 154 + length, top + 11, figure_text(time, "us"))
    return len(times) * LINE + 10


def draw_times(rows: list[Row], workload: str, title: str, path: Path) -> Path | None:
    """A column for each transport, and in it a panel for each number of ranks."""
    drawing = Drawing(title, "Shorter is better. Each size has a scale of its own.")
    own_shapes = shapes(select(rows, SHM, workload) + select(rows, TCP, workload))
    y = 62.0
    for number, (ranks, size) in enumerate(own_shapes):
        if number == 0 or own_shapes[number - 1][0] != ranks:
            for column, name in enumerate(PATHS):
                drawing.text(16 + column * WIDTH / 2, y + 14, f"{ranks} ranks, over {name}", size=13, bold=True)
                drawing.box(16 + column * WIDTH / 2, y + 20, WIDTH / 2 - 32, 1, FAINT)
            y += 28
        heights = []
        for column, peers in enumerate(PATHS.values()):
            turns = {peer: by_turn(select(rows, peer, workload), (ranks, size)) for peer in peers}
            if times := {peer: median(each.values()) for peer, each in turns.items() if each}:
                heights.append(draw_group(drawing, 16 + column * WIDTH / 2, y, size, times))
        y += max(heights)
    return drawing.save(path, y + 6) if own_shapes else None


def draw(rows: list[Row], results: list[Outcome], directory: Path) -> list[Path]:
    """Each plot for which there are rows."""
    directory.mkdir(parents=True, exist_ok=True)
    titles = {
        "pingpong": "A tensor sent there and back, never rewritten",
        "pingpong_rewrite": "A tensor sent there and back, with every byte written and read on each side",
        "allreduce": "A sum of floats over all ranks, in place",
    }
    paths = [draw_times(rows, name, title, directory / f"{name}.svg") for name, title in titles.items()]
    if with_goals := [result for result in results if result.peer and result.target.least_speed]:
        paths.append(draw_ratios(with_goals, directory / "ratios.svg"))
    return [path for path in paths if path]
