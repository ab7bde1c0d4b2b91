"""The errors that the client raises."""


class PlacementError(Exception):
    """A placement cannot be used in the way that was asked."""


class StalePlacement(PlacementError):
    """A worker is no longer where its `Placement` says, since it was lost, healed or moved."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is no longer where this placement says: "
            "use the placement that `wait_for_change` returns, or connect again"
        )


class NotReady(PlacementError):
    """The placement was not Ready in time. `reason` and `message` are those of its `Ready` condition."""

    def __init__(self, name: str, reason: str, message: str) -> None:
        super().__init__(name, reason, message)
        self.name = name
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        detail = f"{self.reason}: {self.message}" if self.message else self.reason
        return f"placement {self.name!r} is not ready: {detail}"


class Refused(NotReady):
    """The placement does not fit, or its spec is invalid."""
