#!/usr/bin/env python3
"""Draws docs/speed.svg from the first table of docs/performance.md. It needs matplotlib."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
ROW = r"^\| (.+) \| `(.+)` \| ([\d.]+) \| `(.+)` \| ([\d.]+) \|$"


def main() -> None:
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.M)
    # With a fixed salt and no date, the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferry"})
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    for place, (_, ours, our_rate, theirs, their_rate) in enumerate(rows):
        rates = [float(our_rate), float(their_rate)]
        bars = axes.barh([place - 0.2, place + 0.2], rates, 0.38, color=["#0b6bcb", "#9aa3ad"])
        axes.bar_label(bars, [f"{our_rate}  {ours}", f"{their_rate}  {theirs}"], padding=4)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xlim=(0, 70), xticks=[], title="GB/s for 1 GiB of ordinary memory (H200, PCIe 5)")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
