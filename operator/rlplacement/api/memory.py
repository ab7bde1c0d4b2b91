"""Measures the memory of a value whose size a tenant controls."""

import sys

_SCALARS = frozenset({str, int, float, bool, type(None)})


def bytes_in_memory(value: object) -> int:
    """Counts each object that the value holds once. It may be called from a thread while others read it."""
    found, level = dict[int, object](), [value]
    while new := {key: each for each in level if (key := id(each)) not in found}:
        found |= new
        level = []
        for each in [each for each in new.values() if type(each) not in _SCALARS]:
            if isinstance(each, dict):
                level.extend(each)
                level.extend(each.values())
            elif isinstance(each, tuple | list | set | frozenset):
                level.extend(each)
            elif hasattr(each, "__dict__"):
                # A pydantic model keeps a set of field names too, which is much of a short one's size.
                level += [vars(each), getattr(each, "__pydantic_fields_set__", None)]
    return sum(map(sys.getsizeof, found.values()))
