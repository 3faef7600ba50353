"""Figures of per-class values for TensorBoard. Pillow draws them 50 times as fast as matplotlib."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import distribution

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

_MAX_LABELED_CLASSES = 70
_MAX_LABEL_LENGTH = 22  # Characters.
# Sizes in pixels.
_PLOT_SIZE = 500  # With more classes than this, adjacent classes are summed into one cell.
_LINE_HEIGHT = 14
_LABEL_WIDTH = 150
_PLOT_TOP = 2 * _LINE_HEIGHT
_SERIES_COLORS = ("#1f77b4", "#ff7f0e")
_HEAT_MAP_COLOR = "#08306b"


def draw_class_bars(series: Mapping[str, ArrayLike], classes: Sequence[str]) -> Image.Image:
    """Draw a horizontal bar chart of one or two named series, each of shape (num_classes,)."""
    values = _pool_rows(np.stack([np.asarray(column) for column in series.values()], 1))
    cell_size, max_value = _get_cell_size(len(values)), max(values.max(), 1e-12)
    image, draw = _create_canvas(classes, cell_size, len(values), plot_width=_PLOT_SIZE, bottom_margin=0)
    for index, (name, column) in enumerate(zip(series, values.T, strict=True)):
        color = _SERIES_COLORS[index]
        draw.text((_LABEL_WIDTH + 100 * index, _LINE_HEIGHT // 2), name, color)
        for row, length in enumerate(_PLOT_SIZE * column / max_value):
            top = _PLOT_TOP + cell_size * (row + 0.8 * index / len(series))
            bottom = top + 0.7 * cell_size / len(series)
            draw.rectangle((_LABEL_WIDTH, top, _LABEL_WIDTH + length, bottom), color)
    caption = f"longest bar: {max_value:.3g}"
    draw.text((_LABEL_WIDTH + _PLOT_SIZE, _LINE_HEIGHT // 2), caption, "black", anchor="ra")
    return image


def draw_class_matrix(
    values: ArrayLike, classes: Sequence[str], row_title: str, column_title: str
) -> Image.Image:
    """Draw a heat map of ``values`` (num_classes, num_classes), with each row normalized to sum to 1."""
    values = _pool_rows(_pool_rows(np.asarray(values)).T).T
    fractions = values / values.sum(1, keepdims=True).clip(1e-12)
    cell_size = _get_cell_size(len(values))
    size = cell_size * len(values)
    image, draw = _create_canvas(
        classes, cell_size, len(values), plot_width=max(size, _PLOT_SIZE), bottom_margin=_LABEL_WIDTH
    )
    row_labels = image.crop((0, _PLOT_TOP, _LABEL_WIDTH, _PLOT_TOP + size))
    image.paste(row_labels.transpose(Image.Transpose.ROTATE_90), (_LABEL_WIDTH, _PLOT_TOP + size))
    opacity = Image.fromarray((255 * fractions).astype(np.uint8)).resize(
        (size, size), Image.Resampling.NEAREST
    )
    image.paste(_HEAT_MAP_COLOR, (_LABEL_WIDTH, _PLOT_TOP), opacity)
    draw.rectangle((_LABEL_WIDTH, _PLOT_TOP, _LABEL_WIDTH + size, _PLOT_TOP + size), outline="grey")
    caption = f"Rows: {row_title}. Columns: {column_title}. Shade: share of the row."
    draw.text((_LINE_HEIGHT, _LINE_HEIGHT // 2), caption, "black")
    return image


def _pool_rows(values: np.ndarray) -> np.ndarray:
    """Sum adjacent rows, so that at most ``_PLOT_SIZE`` remain."""
    return np.add.reduceat(values, np.arange(0, len(values), math.ceil(len(values) / _PLOT_SIZE)))


def _get_cell_size(row_count: int) -> int:
    min_size = _LINE_HEIGHT if row_count <= _MAX_LABELED_CLASSES else 1
    return max(min_size, min(3 * _LINE_HEIGHT, _PLOT_SIZE // row_count))


def _create_canvas(
    classes: Sequence[str], cell_size: int, row_count: int, plot_width: int, bottom_margin: int
) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Create a white image, with the class names in its left margin if they fit."""
    width = _LABEL_WIDTH + plot_width + _LINE_HEIGHT
    height = _PLOT_TOP + cell_size * row_count + _LINE_HEIGHT + bottom_margin
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.font = _load_font()
    if len(classes) <= _MAX_LABELED_CLASSES:
        for row, name in enumerate(classes):
            position = (_LABEL_WIDTH - 6, _PLOT_TOP + cell_size * (row + 0.5))
            draw.text(position, name[:_MAX_LABEL_LENGTH], "black", anchor="rm")
    return image, draw


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans, because Pillow's default font has few glyphs."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), 11)
