"""Measures the memory of a value whose size a tenant controls."""

import sys


def bytes_in_memory(value: object) -> int:
    """Counts each object that the value holds once. It may be called from a thread while others read it."""
    size, seen, left = 0, set[int](), [value]
    while left:
        if id(each := left.pop()) in seen:
            continue
        seen.add(id(each))
        size += sys.getsizeof(each)
        if isinstance(each, dict):
            left.extend(each)
            left.extend(each.values())
        elif isinstance(each, tuple | list | set | frozenset):
            left.extend(each)
        elif hasattr(each, "__dict__"):
            # A pydantic model keeps a set of field names too, which is larger than the rest of a short one.
            left += [vars(each), getattr(each, "__pydantic_fields_set__", None)]
    return size
