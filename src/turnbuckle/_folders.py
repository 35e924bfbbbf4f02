"""Locates the directory for files that Turnbuckle cannot make again."""

import os
import sys
from pathlib import Path


def data_folder() -> Path:
    usual = {"darwin": "~/Library/Application Support", "win32": os.environ.get("LOCALAPPDATA")}
    folder = os.environ.get("XDG_DATA_HOME") or usual.get(sys.platform) or "~/.local/share"
    # Path.expanduser raises for a user who has no home folder, as in many containers.
    return Path(os.path.expanduser(folder)) / "turnbuckle"  # noqa: PTH111
