import sys
from pathlib import Path

import pytest

from turnbuckle.capabilities import MCP

SERVER = str(Path(__file__).with_name("plain_server.py"))


class Plain:
    """Makes capabilities for plain_server.py, and reads what those servers logged."""

    def __init__(self, folder):
        self._log = folder / "server.log"
        self._log.touch()

    def entry(self, *tools, **env):
        return {
            "command": sys.executable,
            "args": ["-I", "-S", SERVER, *tools],
            "env": {"LOG": str(self._log), **env},
        }

    def __call__(self, *tools, env=None, **options):
        return MCP(**self.entry(*tools, **(env or {})), **{"id": "plain", **options})

    @property
    def log(self):
        return self._log.read_text().split()


@pytest.fixture
def plain(tmp_path):
    return Plain(tmp_path)
