"""Turns plain data into a spec, or into an error that names the field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import nearest, suggestion

_MAX_REPORTED = 5
# No field of the spec is this deep, so there is no need to recurse further.
_MAX_DEPTH = 10
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "int_type": "a whole number",
    "string_type": "text",
    "tuple_type": "a list",
}
_LIMITS = {
    "greater_than_equal": "must be at least {ge}, not {input}",
    "less_than_equal": "must be at most {le}, not {input}",
    "string_too_long": "must be at most {max_length} characters long",
    "string_too_short": "must not be empty",
    "too_long": "must have at most {max_length} entries",
    "too_short": "must not be empty",
    "missing": "is required",
}


def parse_spec(data: object) -> PlacementSpec:
    """Raises InvalidSpec with the path of the first mistake, and a message that lists the next few too."""
    try:
        return PlacementSpec.model_validate(as_stored(data))
    except ValidationError as error:
        errors = _root_causes(error.errors(include_url=False))
    first, *others = errors[:_MAX_REPORTED]
    parts = [_problem(first), *(f"also {_path(each['loc'])}: {_problem(each)}" for each in others)]
    if len(errors) > _MAX_REPORTED:
        parts.append(f"and {len(errors) - _MAX_REPORTED} more")
    raise InvalidSpec(_path(first["loc"]), "; ".join(parts).replace("?; ", "? "))


def dump_spec(spec: PlacementSpec) -> dict[str, Any]:
    """The shortest plain data that parses to this spec."""
    return spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def described(value: object) -> str:
    """A short name for a value that a user gave, in the words of YAML."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"the text {value[:40]!r}" if isinstance(value, str) else str(value)[:40]


def as_stored(data: object, depth: int = 0) -> object:
    """Normalises the data as the API server does: null fields are dropped, and 4.0 becomes 4."""
    if isinstance(data, float) and data.is_integer() and abs(data) < 2**63:
        return int(data)
    if isinstance(data, Mapping) and depth < _MAX_DEPTH:
        return {key: as_stored(value, depth + 1) for key, value in data.items() if value is not None}
    if isinstance(data, list | tuple) and depth < _MAX_DEPTH:
        return [as_stored(item, depth + 1) for item in data]
    return data


def _root_causes(errors: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Puts unknown fields first, and drops the errors that are only a result of another error."""
    unknown = [each for each in errors if each["type"] == "extra_forbidden"]
    meant = {
        (*each["loc"][:-1], nearest(each["loc"][-1], _fields_at(each["loc"][:-1])))
        for each in unknown[:_MAX_REPORTED]
    }
    return unknown + [
        each
        for each in errors
        if each["type"] != "extra_forbidden"
        and not (each["type"] == "missing" and each["loc"] in meant)
        and not (each["type"] == "too_short" and each["input"])
    ]


def _problem(error: Mapping[str, Any]) -> str:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return f"unknown field; {_field_hint(error['loc'])}"
    if kind == "literal_error":
        choices = context["expected"].split("'")[1::2]
        shown = repr(value[:40]) if isinstance(value, str) else described(value)
        return f"{shown} is not a valid value; {suggestion(shown, choices)}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {described(value)}{_quoting_hint(kind, value)}"
    if kind == "string_pattern_mismatch":
        letters = "letters" if "A-Z" in context["pattern"] else "lower-case letters"
        return f"{value!r} is not a valid name: use {letters}, digits and inner dashes ({context['pattern']})"
    if kind in _LIMITS:
        return _LIMITS[kind].format(**context, input=described(value))
    return str(error["msg"]).removeprefix("Value error, ")


def _quoting_hint(kind: str, value: object) -> str:
    if kind == "string_type" and isinstance(value, bool | int | float):
        return " (put it in quotes)"
    quoted = isinstance(value, str) and (value.isdigit() or value.lower() in ("true", "false"))
    return " (remove the quotes)" if quoted and kind in ("int_type", "bool_type") else ""


def _field_hint(location: Sequence[Any]) -> str:
    word, fields = location[-1], _fields_at(location[:-1])
    # The field may be written one level too high or too low, such as `gpu` beside `resources`.
    below: dict[str, str] = {}
    for name, inner_fields in fields.items():
        for inner in inner_fields:
            below.setdefault(inner, f"{name}.{inner}")
    if nearest(word, fields) is None:
        if len(location) > 1 and word in _fields_at(_parent(location[:-1])):
            return f"it belongs one level up, in {_path(_parent(location[:-1]))}"
        if best := nearest(word, below):
            return f"did you mean {below[best]!r}?"
    return suggestion(word, fields)


def _parent(location: Sequence[Any]) -> Sequence[Any]:
    return location[:-2] if isinstance(location[-1], int) else location[:-1]


def _fields_at(location: Iterable[int | str]) -> dict[str, Any]:
    fields = _field_tree(PlacementSpec)
    for part in location:
        if isinstance(part, str):
            fields = fields.get(part, {})
    return fields


def _field_tree(annotation: object) -> dict[str, Any]:
    """Maps the name of each field of a type, as users write it, to the fields below it."""
    if arguments := get_args(annotation):
        return {name: below for each in arguments for name, below in _field_tree(each).items()}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {str(field.alias): _field_tree(field.annotation) for field in annotation.model_fields.values()}
    return {}


def _path(location: Iterable[int | str]) -> str:
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location if part != "[key]"
    )
    return "spec" + "".join(parts)
