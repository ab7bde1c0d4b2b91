"""Draws a picture as text. Letters carry all of the meaning, so it needs no colour, and is ASCII."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from rlplacement.api.spelling import counted
from rlplacement.cli.drawing.picture import Box, Gpu, Picture, Row, colour_of

_FREE, _SPARE, _BROKEN, _BUSY_HOST, _IDLE_HOST = ".", "~", "!", "+", "-"
# Up to this many hosts, each gets a line that names its ranks.
_MAX_LISTED_HOSTS = 16
# With more rows than this, consecutive rows that look the same are drawn only once.
_MAX_ROWS = 40
# More consecutive unused hosts than this are counted and not drawn.
_MAX_UNUSED_HOSTS = 32
_PIPE_WIDTH = 140
_MAX_LABEL = 32


def print_lines(lines: Sequence[Text]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    for line in lines:
        line.rstrip()
    if console.is_terminal:
        with console.capture() as captured:
            console.print(Text("\n").join(lines))
        sys.stdout.write(captured.get())
    else:
        sys.stdout.writelines(f"{line.plain}\n" for line in lines)
    sys.stdout.flush()


def table_lines(table: Sequence[Sequence[str]], numeric: range) -> list[Text]:
    """The first row is the header. The columns in `numeric` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = [f">{width}" if column in numeric else f"<{width}" for column, width in enumerate(widths)]
    lines = [Text("  ".join(map(format, row, formats))) for row in table]
    lines[0].stylize("dim")
    return lines


def print_picture(picture: Picture, *, wide: bool) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    listed = wide or len(picture.boxes) <= _MAX_LISTED_HOSTS
    lines = [Text(picture.title, "bold"), Text()]
    if any(box.workers for box in picture.boxes):
        for heading, rows in groupby(picture.rows, key=lambda row: row.heading):
            lines += [Text(heading, "dim")] if heading else []
            section = list(rows)
            lines += _line_per_host(picture, section) if listed else _line_per_domain(picture, section, width)
        lines += [Text(f"and {picture.unused}", "dim")] if picture.unused else []
        lines += [Text(), *_legend(picture, listed), Text()]
    for index, line in enumerate(table_lines(picture.table, range(1, len(picture.table[0]))), -1):
        symbol = picture.symbols.get((index,), " ")
        lines.append(Text.assemble((symbol, _style((index,)) if symbol != " " else ""), " ", line))
    print_lines([*lines, Text(), *map(Text, picture.remarks)] if picture.remarks else lines)


def _style(components: Sequence[int]) -> str:
    return f"bold {colour_of(components[0])}" + (f" on {colour_of(components[-1])}" if components[1:] else "")


def _cell(picture: Picture, gpu: Gpu) -> tuple[str, str]:
    if gpu.broken:
        return _BROKEN, "bold white on red"
    if gpu.spare:
        return _SPARE, ""
    if not gpu.components:
        return _FREE, "dim"
    symbol = picture.symbols[gpu.components]
    return symbol.lower() if gpu.replica % 2 else symbol, _style(gpu.components)


def _host(picture: Picture, box: Box) -> Text:
    if not box.gpus and box.broken:
        return Text(_BROKEN, "bold red")
    if not box.gpus and box.spare:
        return Text(_SPARE)
    if not box.gpus:
        return Text(_BUSY_HOST) if box.workers else Text(_IDLE_HOST, "dim")
    cells = groupby(_cell(picture, gpu) for gpu in box.gpus)
    return Text.assemble(*((symbol * len(list(run)), style) for (symbol, style), run in cells))


def _hosts(picture: Picture, row: Row) -> Iterator[Text]:
    for used, run in groupby(row.boxes, key=lambda box: box.is_taken):
        boxes = list(run)
        if used or len(boxes) <= _MAX_UNUSED_HOSTS:
            yield from (_host(picture, box) for box in boxes)
        else:
            gpus = counted(sum(len(box.gpus) for box in boxes), "GPU")
            yield Text(f"({counted(len(boxes), 'unused host')}, {gpus})", "dim")


def _line_per_host(picture: Picture, rows: Sequence[Row]) -> Iterator[Text]:
    name_width = max(len(box.name) for box in picture.boxes)
    gpu_width = max(len(box.gpus) or 1 for box in picture.boxes)
    for row in rows:
        if row.label:
            yield Text(f"  {row.label}")
        for box in row.boxes:
            cells = _host(picture, box)
            cells.pad_right(gpu_width - len(cells))
            yield Text.assemble(f"    {box.name:{name_width}}  ", cells, f"  {picture.contents(box)}")


def _line_per_domain(picture: Picture, rows: Sequence[Row], width: int) -> Iterator[Text]:
    label_width = min(_MAX_LABEL, max(len(row.label) for row in picture.rows))
    drawn = [(row, list(_hosts(picture, row)), picture.without_gpus(row)) for row in rows]
    for _, run in groupby(drawn, key=lambda each: ([host.plain.upper() for host in each[1]], each[2])):
        alike = list(run)
        folded = len(picture.rows) > _MAX_ROWS and len(alike) > 2
        for row, hosts, others in alike[:1] if folded else alike:
            pieces = [*hosts, *([Text(f" + {others}", "dim")] if others else [])]
            yield from _wrapped(f"  {_shortened(row.label):{label_width}} ", pieces, width)
        if folded:
            more = counted(len(alike) - 1, f"more {picture.row_level}")
            yield Text(f"  {'':{label_width}}  and {more} like it, to {alike[-1][0].label}", "dim")


def _shortened(label: str) -> str:
    # Long ids, such as NVLink cliques, differ at their start or at their very end.
    return label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 11]}...{label[-8:]}"


def _wrapped(label: str, pieces: Sequence[Text], width: int) -> Iterator[Text]:
    line = Text(label)
    for piece in pieces:
        if len(line) > len(label) and len(line) + 1 + len(piece) > width:
            yield line
            line = Text(" " * len(label))
        line.append(" ")
        line.append_text(piece)
    yield line


def _legend(picture: Picture, listed: bool) -> Iterator[Text]:
    gpus = {gpu for box in picture.boxes for gpu in box.gpus}
    has_cpu_hosts = any(not box.gpus for box in picture.boxes)
    entries = {
        "each word is a host, each character a GPU": not listed and bool(gpus),
        f"{_FREE} free": Gpu() in gpus,
        f"{_SPARE} spare": any(box.spare for box in picture.boxes),
        "lower case: odd replicas": any(gpu.replica % 2 and len(gpu.components) == 1 for gpu in gpus),
        f"{_BROKEN} broken": any(box.broken for box in picture.boxes),
        f"{_BUSY_HOST} used and {_IDLE_HOST} unused host without GPUs": has_cpu_hosts,
        "#N replica N": listed
        and any(each.workers[-1].replica for each in picture.components if each.workers),
    }
    yield Text("; ".join(text for text, applies in entries.items() if applies), "dim")
    for components, symbol in picture.symbols.items():
        if components[1:]:
            names = " + ".join(picture.components[index].name for index in components)
            yield Text.assemble((symbol, _style(components)), f" shared by {names}")
