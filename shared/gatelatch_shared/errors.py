"""Errors whose messages are shown to users."""

import math


class UserError(Exception):
    """An error that the user can correct. Its one-line message names the cause and holds no secret."""

    status = 400


class ForbiddenError(UserError):
    status = 403


class NotFoundError(UserError):
    status = 404


class RateLimitError(UserError):
    status = 429

    def __init__(self, subject: str, retry_after_seconds: float) -> None:
        self.retry_after = math.ceil(retry_after_seconds)
        super().__init__(f"Too many {subject}. Try again in {self.retry_after} s.")
