"""Refusals that carry an HTTP status."""

from ggtool.errors import GgtoolError

SHUTTING_DOWN = "the server is shutting down"


class StatusError(GgtoolError):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}
