"""The look that the charts share, and turning one into an image."""

import base64
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, FAINT, UNCLUSTERED = "#1f2933", "#5f6b7a", "#e4e8ec", "#aab3bd"
ABOVE, BELOW = "#c8622a", "#2f6fb0"
# All dark enough to carry a white number.
_PALETTE = (
    *("#2f6fb0", "#dd7a1c", "#2e9367", "#cc4452", "#8460b8", "#1798ab", "#a88a10", "#c95a9e"),
    *("#6f8f22", "#8f5d42", "#27457a", "#8c2f4f", "#17605c", "#5b6fe0", "#b4471a", "#5c3a82"),
)
_WIDTH = 5.6  # Inches. Narrow, so that the text is still legible on a phone.
_EAST_ASIAN_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Hiragino Sans", "Arial Unicode MS")
_SVG_METADATA = ("Creator", "Date", "Format", "Type")
_STYLE = {
    "axes.edgecolor": UNCLUSTERED,
    "axes.formatter.limits": (-5, 7),
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10.5,
    "svg.fonttype": "none",  # The browser then finds a font for every script.
    "svg.hashsalt": "birchdb",
    "text.color": INK,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}

_settings_lock = threading.RLock()  # Matplotlib's settings are global.


class Chart(Figure):
    """A notebook shows one even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def colour(rank: int | None) -> str:
    return UNCLUSTERED if rank is None else _PALETTE[rank % len(_PALETTE)]


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    chosen = [name for name in ("Helvetica", "Arial", "Liberation Sans") if name in installed]
    fallbacks = [name for name in _EAST_ASIAN_FONTS if name in installed]
    return [*chosen[:1], "DejaVu Sans", *fallbacks, "sans-serif"]


@contextmanager
def styled() -> Iterator[None]:
    settings: list[Any] = ["default", {**_STYLE, "font.family": _fonts()}]
    with _settings_lock, style.context(settings):
        yield


def new_axes(height: float) -> Axes:
    return Chart((_WIDTH, height), dpi=130, layout="constrained").subplots()


def badge(axes: Axes, cluster_id: int, rank: int, place: Any, **placing: Any) -> None:
    """A cluster's number on its colour."""
    box = {"boxstyle": "round,pad=0.28,rounding_size=0.6", "fc": colour(rank), "ec": "white"}
    text: dict[str, Any] = {
        "color": "white",
        "weight": "bold",
        "size": 9,
        "ha": "center",
        "va": "center",
    }
    axes.annotate(f"{cluster_id:^3}", place, bbox=box, **text, **placing)


def as_data_url(figure: Any) -> str:
    image = io.BytesIO()
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="svg", dpi=220, metadata=dict.fromkeys(_SVG_METADATA))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
