"""Draw docs/images/methods.png: every method on a few generated shapes.

python -m scripts.draw_methods
"""

from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.shapes import found_labels, shape
from birchdb.methods.registry import METHOD_NAMES

TARGET = Path(__file__).resolve().parents[1] / "docs" / "images" / "methods.png"
COLUMNS = [("blobs", 0), ("sizes", 0), ("moons", 0), ("rings", 0), ("spirals", 0), ("frame", 0.1)]
COLOURS = np.array(["#0072b2", "#e69f00", "#009e73", "#cc79a7"])


def main() -> None:
    figure = Figure(figsize=(8.4, 1.13 * len(METHOD_NAMES)), dpi=100, layout="constrained")
    panels = figure.subplots(len(METHOD_NAMES), len(COLUMNS))
    for column, (name, noise) in enumerate(COLUMNS):
        rows, truth = shape(name, 1500, noise, seed=100)
        panels[0, column].set_title(f"{name}, with noise" if noise else name, fontsize=11)
        for method, panel in zip(METHOD_NAMES, panels[:, column], strict=True):
            labels = found_labels(method, rows, int(truth.max()) + 1)
            left_to_right = (np.bincount(labels, rows[:, 0]) / np.bincount(labels)).argsort()
            colours = COLOURS[left_to_right.argsort()[labels] % len(COLOURS)]
            panel.scatter(*rows.T, c=colours, s=2, linewidths=0, antialiased=False)
            panel.set(xticks=[], yticks=[], ylabel="" if column else method)
            panel.set_aspect("equal", "datalim")
            panel.spines[:].set_color("#dddddd")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    picture.quantize(16, Image.Quantize.MAXCOVERAGE).save(TARGET, optimize=True)


if __name__ == "__main__":
    main()
