"""The error for input that cannot be replayed."""


class ReplayInputError(Exception):
    """A trace, a manifest or a setting is invalid or exceeds a limit. The message is complete."""
