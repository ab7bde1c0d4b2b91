"""What Ray makes of a command line's labels, by Ray's own parsers."""

import json

from ray._private.label_utils import parse_node_labels_json, parse_node_labels_string


def split_labels(arguments):
    """The values of the `--labels` flags, and the other arguments."""
    values, others = [], []
    words = iter(arguments)
    for word in words:
        if word == "--labels":
            values.append(next(words, "no value"))
        elif word.startswith("--labels="):
            values.append(word.removeprefix("--labels="))
        else:
            others.append(word)
    return values, others


def labels_of(override, arguments):
    """The node's labels, or None if `ray start` would stop."""
    value = ["", *split_labels(arguments)[0]][-1]
    for parse in (parse_node_labels_string, parse_node_labels_json):
        try:
            return parse(value) | json.loads(override or "{}")
        except ValueError:
            continue
    return None
