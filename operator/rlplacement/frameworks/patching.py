"""Replaces a framework's function, where the framework offers no other way in."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def replaces(owner: Any, attribute: str) -> Callable[[Function], None]:
    """Puts a function in the place of `owner.attribute`. It gets the original as its first argument.

    A second replacement takes the place of the first, so that an adapter can be installed again.
    """
    current = getattr(owner, attribute)
    original = getattr(current, "_rlplacement_original", current)

    def replace(function: Function) -> None:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replacement._rlplacement_original = original  # type: ignore[attr-defined]
        setattr(owner, attribute, replacement)

    return replace
