"""Reads how a command ended from Claude Code's words, for its runtime and for its hook."""

import re


def command_exited(error: str) -> bool:
    """Whether a failed command ended by itself. One that timed out is given an exit code too."""
    return bool(re.match(r"Exit code \d", error)) and "\nCommand timed out after " not in error
