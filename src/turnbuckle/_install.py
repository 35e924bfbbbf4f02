"""The advice that errors give on installing Turnbuckle or one of its extras.

Turnbuckle is not on a package index, where its bare name could fetch someone else's code. So the advice
always names a path, and pip refuses the command if it is pasted before that path has been filled in.
"""


def how_to_install(extra: str = "") -> str:
    """The command that adds `extra`, or with no extra the one that installs another version."""
    wanted = f"[{extra}]" if extra else ""
    return f"pip install '/path/to/turnbuckle{wanted}' (the path of a checkout or wheel)"
