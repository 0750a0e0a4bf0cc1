"""The library's own exception."""


class UnsupportedError(NotImplementedError):
    """An implementation that was asked for by name cannot take this case. Says why."""
