"""The checks of the `doctor` command. A check raises if it fails, and may return a remark."""


class Skipped(Exception):
    """Raised by a check that does not apply to this machine, or to the user's settings."""
