"""What is known at one point of a script."""

from dataclasses import dataclass, field, replace

from rlplacement.importer import unknown

# A variable's text, or an array's elements.
Value = str | tuple[str, ...]
# The name under which `$1` and the other arguments are kept.
ARGUMENTS = "@"


@dataclass
class State:
    variables: dict[str, Value]
    exported: frozenset[str] = frozenset()
    # What has been printed, which `$(...)` captures.
    output: str = ""
    # The files that the script has written from here-documents, by path.
    files: dict[str, str] = field(default_factory=dict)
    # False once this path through the script has left by `exit`, `return`, `break` or `continue`.
    running: bool = True

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), files=dict(self.files))


def elements(value: Value | None) -> tuple[str, ...]:
    return () if value is None else (value,) if isinstance(value, str) else value


def merged(states: list[State], cause: str) -> State:
    """The state after one of several paths was taken, and it is not known which."""
    result, *others = [state for state in states if state.running] or states[:1]
    mark = unknown.mark(cause)
    for other in others:
        variables = dict(result.variables)
        for name in result.variables.keys() | other.variables.keys():
            if (one := result.variables.get(name)) != (two := other.variables.get(name)):
                variables[name] = _either(one, two, mark)
        files = result.files | other.files
        files |= {path: mark for path, text in result.files.items() if files[path] != text}
        output = result.output if result.output == other.output else mark
        result = State(variables, result.exported | other.exported, output, files)
    return result


def _either(one: Value | None, two: Value | None, mark: str) -> Value:
    """Only the words that differ are marked, so an optional argument does not hide those beside it."""
    if isinstance(one, tuple) or isinstance(two, tuple):
        return _either_words(elements(one), elements(two), mark)
    return " ".join(_either_words(tuple((one or "").split()), tuple((two or "").split()), mark))


def _either_words(one: tuple[str, ...], two: tuple[str, ...], mark: str) -> tuple[str, ...]:
    shortest = min(len(one), len(two))
    start = next((at for at in range(shortest) if one[at] != two[at]), shortest)
    end = next((at for at in range(shortest - start) if one[-1 - at] != two[-1 - at]), shortest - start)
    first, second = one[start : len(one) - end], two[start : len(two) - end]
    certain = {word for word in set(first) & set(second) if "=" in word}
    middle = [word if word in certain or unknown.cause(word) else word + mark for word in first + second]
    return (*one[:start], *dict.fromkeys(middle), *one[len(one) - end :])
