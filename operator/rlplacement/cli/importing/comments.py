"""Writes YAML with comments, which PyYAML cannot."""

from collections.abc import Mapping
from typing import Any

import yaml

from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.messages import printable

# By the path of the field or list entry that each is about.
Comments = Mapping[tuple[str | int, ...], str]


def commented(data: object, comments: Comments, *, above: bool = False) -> str:
    """A comment goes after the first line of its value, or `above` its key, if the data has that path."""
    text = dump_yaml(data)
    lines = text.split("\n")
    root = yaml.compose(text, yaml.SafeLoader)
    for path, comment in comments.items():
        pair: Any = (root, root)
        for step in path:
            pair = pair and _child(pair[1], step)
        if pair and above:
            line = lines[at := pair[0].start_mark.line]
            indent = line[: len(line) - len(line.lstrip(" "))]
            lines[at] = f"{indent}# {printable(comment)}\n{line}"
        elif pair:
            lines[pair[1].start_mark.line] += f"  # {printable(comment)}"
    return "\n".join(lines)


def _child(node: yaml.Node, step: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    if isinstance(step, int):
        return node.value[step], node.value[step]
    return next((pair for pair in node.value if pair[0].value == step), None)
