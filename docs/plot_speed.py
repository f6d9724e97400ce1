"""Draws the README's plot from the first rows of its Speed table: `python docs/plot_speed.py`."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
ROWS = 5
OURS, PEER = "#0b6fb8", "#b4bac1"


def speed_table() -> list[dict[str, str]]:
    section = (DOCS.parent / "README.md").read_text(encoding="utf-8").split("\n## Speed\n")[1].split("\n## ")[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in re.findall(r"(?m)^\|(.*)\|$", section))
    return [dict(zip(header, row, strict=True)) for row in rows[:ROWS]]


def share(ours: str, theirs: str) -> float:
    """Of two cells such as "0.58 s"."""
    (our_number, our_unit), (their_number, their_unit) = ours.split(), theirs.split()
    if our_unit != their_unit:
        raise ValueError(f"Give {ours} and {theirs} in the same unit.")
    return float(our_number) / float(their_number)


def draw(path: Path) -> None:
    rows = speed_table()
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, column in zip(panels, ("Time", "Memory"), strict=True):
        for place, row in enumerate(rows):
            ours, theirs = row[column], row[f"Peer's {column.lower()}"]
            bars = axes.barh([place - 0.2, place + 0.2], [share(ours, theirs), 1], 0.38, color=[OURS, PEER])
            axes.bar_label(bars, [f"{ours}, scalegnn", f"{theirs}, {row['Peer']}"], padding=4, fontsize=8.5)
        axes.set(xlim=(0, 1.45 * axes.get_xlim()[1]), xticks=[])
        axes.set_title({"Time": "Time", "Memory": "Peak private memory"}[column], loc="left", fontsize=11)
        axes.spines[:].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(rows)), [row["Job"].partition(" (")[0] for row in rows])
    panels[0].invert_yaxis()
    figure.supxlabel("Synthetic graphs on 2 CPU cores. Each pair is scaled to its peer. Shorter is better.", fontsize=9)
    # Text stays text, and the same table gives the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
