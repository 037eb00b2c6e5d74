"""Refusals that carry an HTTP status."""

from ggtool.errors import GgtoolError


class StatusError(GgtoolError):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class StoppingError(StatusError):
    def __init__(self) -> None:
        super().__init__(503, "the server is shutting down")
