"""Locates the cache directory, for files that Turnbuckle can make again."""

import os
import sys
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("TURNBUCKLE_CACHE_DIR"):
        return Path(chosen).expanduser()
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return Path(usual or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "turnbuckle"
