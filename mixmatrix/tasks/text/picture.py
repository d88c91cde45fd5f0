"""A picture of held-out text, shaded by how much each token surprised the model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

COLUMNS, ROWS = 64, 16
MOST_BITS = 14


def draw_surprise(windows: Sequence[Sequence[tuple[str, float]]], path: Path) -> None:
    """Each window, a list of (token's text, bits), starts on a new row."""
    rows: list[list[tuple[str, float]]] = []
    for window in windows:
        characters = [(character, bits) for text, bits in window for character in text or "¶"]
        rows += [characters[start : start + COLUMNS] for start in range(0, len(characters), COLUMNS)]
    rows = rows[:ROWS]

    figure = Figure(figsize=(9, 0.9 + 0.28 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title="Held-out text: darker tokens were harder to predict")
    shade = np.full((len(rows), max(map(len, rows))), np.nan)
    for y, row in enumerate(rows):
        for x, (character, bits) in enumerate(row):
            shade[y, x] = bits
            shown = "↵" if character == "\n" else character if character.isprintable() else "·"
            axes.text(x, y, shown, ha="center", va="center", family="monospace", parse_math=False)
    image = axes.imshow(shade, cmap="Oranges", vmin=0, vmax=MOST_BITS, aspect="auto")
    figure.colorbar(image, label="bits")
    figure.savefig(path)
