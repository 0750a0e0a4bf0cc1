"""The library's own exception."""


class UnsupportedError(NotImplementedError):
    """An implementation that was requested by name does not support the call.

    The message gives the reason.
    """

    _reason: str | None = None


def unsupported(summary: str, reason: str) -> UnsupportedError:
    """An error with the message "summary: reason", from which `reason_of` recovers the reason."""
    error = UnsupportedError(f"{summary}: {reason}")
    error._reason = reason
    return error


def reason_of(error: UnsupportedError) -> str:
    """The message without its description of the call, for a table that already names the call."""
    return error._reason or str(error)
