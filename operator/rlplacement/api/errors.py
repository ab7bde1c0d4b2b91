"""Errors in what users give us."""


class InvalidSpec(ValueError):
    """A spec that is malformed or contradicts itself, on whatever cluster."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class UnreadableFormat(ValueError):
    """A stored or published value that is damaged, or was written by a later version."""
