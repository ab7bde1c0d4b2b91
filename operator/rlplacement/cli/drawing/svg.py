"""Draws a picture as SVG: each rack a card, each host a line in it, each GPU a cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import groupby

from rlplacement.cli.drawing.picture import Box, Gpu, Picture, Row, colour_of

PAGE, MARGIN, _GAP, _PAD = 960, 24, 12, 10
_CELL_WIDTH, _CELL_HEIGHT, _STEP, _DOT = 22, 13, 2, 9
# A domain with more hosts than this continues in another column.
_HOSTS_PER_COLUMN = 18
_MAX_DOTS = 6
LINE, _LETTER = 20, 7.0
_INK = "#1f2328"
FAINT = "#656d76"
_FREE = "#dfe3e8"
_CARD = "#f6f8fa"
BORDER = "#d0d7de"
_BROKEN = "#cf222e"
_ODD_REPLICA = ' opacity=".65"'
_SPARE_OUTLINE = f' stroke="{FAINT}" stroke-dasharray="3 2"'


@dataclass
class Canvas:
    parts: list[str] = field(default_factory=list)
    right: float = 0

    def text(self, x: float, y: float, words: str, extra: str = "", letter: float = _LETTER) -> None:
        self.parts.append(f'<text x="{x:g}" y="{y:g}"{extra}>{escape(words)}</text>')
        self.right = max(self.right, x if "anchor" in extra else x + len(words) * letter)

    def rect(self, x: float, y: float, width: float, height: float, fill: str, extra: str = "") -> None:
        self.parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}"{extra}/>'
        )
        self.right = max(self.right, x + width)

    def document(self, title: str, bottom: float) -> str:
        width, height = math.ceil(self.right + MARGIN), math.ceil(bottom + MARGIN)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">'
        )
        background = f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>'
        return "\n".join([head, f"<title>{escape(title)}</title>", background, *self.parts, "</svg>"])

    def dot(self, x: float, y: float, fill: str) -> None:
        self.parts.append(f'<circle cx="{x:g}" cy="{y:g}" r="3.5" fill="{fill}"/>')

    def gpu(self, x: float, y: float, gpu: Gpu) -> None:
        if gpu.spare:
            self.rect(x + 0.5, y + 0.5, _CELL_WIDTH - 1, _CELL_HEIGHT - 1, "#fff", _SPARE_OUTLINE)
            return
        extra = _ODD_REPLICA if gpu.replica % 2 and not gpu.broken else ""
        self.rect(x, y, _CELL_WIDTH, _CELL_HEIGHT, _BROKEN if gpu.broken else _fill(gpu.components), extra)


def _fill(components: Sequence[int]) -> str:
    if len(components) > 1:
        return f"url(#{_stripes_id(components)})"
    return colour_of(components[0]) if components else _FREE


def _stripes_id(components: Sequence[int]) -> str:
    return "shared-" + "-".join(map(str, components))


def _stripes(components: Sequence[int]) -> str:
    """A slanted stripe for each component that time-shares a GPU."""
    stops = (
        f'<stop offset="{edge / len(components):.3f}" stop-color="{colour_of(component)}"/>'
        for position, component in enumerate(components)
        for edge in (position, position + 1)
    )
    return f'<linearGradient id="{_stripes_id(components)}" x2="1" y2="1">{"".join(stops)}</linearGradient>'


def as_svg(picture: Picture) -> str:
    canvas = Canvas([_stripes(each) for each in picture.symbols if len(each) > 1])
    canvas.text(MARGIN, MARGIN + 14, picture.title, ' font-size="17" font-weight="600"', letter=9.5)
    y: float = MARGIN + 30
    for heading, rows in groupby(picture.rows, key=lambda row: row.heading):
        if heading:
            canvas.text(MARGIN, y + 10, heading, f' fill="{FAINT}"')
            y += LINE
        y = _cards(canvas, picture, list(rows), y)
    if picture.unused:
        canvas.text(MARGIN, y + 10, f"and {picture.unused}", f' fill="{FAINT}"')
        y += LINE
    y = _table(canvas, picture, _legend(canvas, picture, y + 4) + 22)
    for remark in picture.remarks:
        canvas.text(MARGIN, y := y + LINE, remark)
    return canvas.document(picture.title, y)


def _dots(picture: Picture, box: Box) -> list[int]:
    """The host's components that use no GPU."""
    return [index for index in box.workers if not picture.components[index].resources.gpu][:_MAX_DOTS]


def _cards(canvas: Canvas, picture: Picture, rows: Sequence[Row], y: float) -> float:
    x: float = MARGIN
    bottom = y
    dots = max(len(_dots(picture, box)) for row in rows for box in row.boxes)
    for row in rows:
        column = max(len(box.gpus) or 1 for box in row.boxes) * (_CELL_WIDTH + _STEP) + dots * _DOT + _PAD
        columns = min(math.ceil(len(row.boxes) / _HOSTS_PER_COLUMN), max(1, (PAGE - 2 * MARGIN) // column))
        lines = math.ceil(len(row.boxes) / columns)
        width = max(columns * column + _PAD - _STEP, min(len(row.label), 20) * _LETTER + 2 * _PAD)
        if x > MARGIN and x + width > PAGE - MARGIN:
            x, y = MARGIN, bottom
        top = _PAD + (LINE if row.label else 0)
        height = top + lines * (_CELL_HEIGHT + _STEP) + _PAD - _STEP
        canvas.rect(x, y, width, height, _CARD, f' rx="6" stroke="{BORDER}"')
        room = round((width - 2 * _PAD) / _LETTER)
        label = row.label if len(row.label) <= room else f"{row.label[: room - 6]}…{row.label[-5:]}"
        canvas.text(x + _PAD, y + _PAD + 11, label)
        for position, box in enumerate(row.boxes):
            across, down = divmod(position, lines)
            _host(canvas, picture, box, x + _PAD + across * column, y + top + down * (_CELL_HEIGHT + _STEP))
        x += width + _GAP
        bottom = max(bottom, y + height + _GAP)
    return bottom


def _host(canvas: Canvas, picture: Picture, box: Box, x: float, y: float) -> None:
    canvas.parts.append(f"<g><title>{escape(box.name)}: {escape(picture.contents(box) or 'unused')}</title>")
    for number, gpu in enumerate(box.gpus or [Gpu(spare=True)] * box.spare):
        canvas.gpu(x + number * (_CELL_WIDTH + _STEP), y, gpu)
    if not box.gpus and not box.spare:
        outline = _BROKEN if box.broken else BORDER
        canvas.rect(x, y + 0.5, _CELL_WIDTH, _CELL_HEIGHT - 1, "#fff", f' stroke="{outline}"')
    x += (len(box.gpus) or 1) * (_CELL_WIDTH + _STEP) + _DOT / 2
    for position, index in enumerate(_dots(picture, box)):
        canvas.dot(x + position * _DOT, y + _CELL_HEIGHT / 2, colour_of(index))
    canvas.parts.append("</g>")


def _legend(canvas: Canvas, picture: Picture, y: float) -> float:
    odd = any(gpu.replica % 2 for box in picture.boxes for gpu in box.gpus)
    words = "Each line is a host and each cell a GPU; grey is free"
    words += ", red is broken" if any(box.broken for box in picture.boxes) else ""
    words += ", dashed is a spare" if any(box.spare for box in picture.boxes) else ""
    words += ", lighter is an odd replica" if odd else ""
    words += ", stripes share a GPU" if any(len(each) > 1 for each in picture.symbols) else ""
    canvas.text(MARGIN, y + 8, f"{words}.", f' fill="{FAINT}" font-size="12"', letter=5.6)
    return y + LINE - 4


def _table(canvas: Canvas, picture: Picture, y: float) -> float:
    widths = [max(map(len, column)) * _LETTER + 18 for column in zip(*picture.table, strict=True)]
    left = MARGIN + _CELL_WIDTH + 8
    for index, (name, *cells) in enumerate(picture.table, -1):
        is_component = 0 <= index < len(picture.components)
        style = "" if is_component or index == len(picture.components) else f' fill="{FAINT}"'
        if is_component and picture.components[index].resources.gpu:
            canvas.gpu(MARGIN, y - 11, Gpu((index,)))
        elif is_component:
            canvas.dot(MARGIN + _CELL_WIDTH / 2, y - 4.5, colour_of(index))
        canvas.text(left, y, name, style)
        for column, cell in enumerate(cells, 2):
            if cell:
                canvas.text(left + sum(widths[:column]), y, cell, f'{style} text-anchor="end"')
        y += LINE
    return y - LINE / 2
