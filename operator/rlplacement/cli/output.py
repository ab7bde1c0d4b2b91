"""Writes results to standard output."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import click

from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.drawing.picture import Picture


def write_data(
    data: Mapping[str, Any], output: str, ranks: Iterable[Mapping[str, Any]] | None = None
) -> None:
    """`ranks` becomes the last field. It can be long, so it is streamed, one rank a line."""
    text = json.dumps(data, indent=2) + "\n" if output == "json" else dump_yaml(data)
    if ranks is None:
        sys.stdout.write(text)
    elif output == "json":
        sys.stdout.write(text.removesuffix("\n}\n") + ',\n  "ranks": [')
        _write_all(f"{',' if index else ''}\n    {json.dumps(row)}" for index, row in enumerate(ranks))
        sys.stdout.write("\n  ]\n}\n")
    else:
        sys.stdout.write(text + "ranks:\n")
        _write_all(f"- {json.dumps(row)}\n" for row in ranks)
    sys.stdout.flush()


def _write_all(pieces: Iterator[str]) -> None:
    # Container images often set PYTHONUNBUFFERED, which would make each piece a system call of its own.
    while batch := "".join(islice(pieces, 1000)):
        sys.stdout.write(batch)


def draw(picture: Picture, output: str) -> None:
    if output == "svg":
        from rlplacement.cli.drawing.svg import as_svg

        click.echo(as_svg(picture))
    else:
        from rlplacement.cli.drawing.terminal import print_picture

        print_picture(picture, wide=output == "wide")
