"""`turnbuckle worker` as a process of its own."""

import asyncio
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


class Workers(ExitStack):
    """Starts workers in `folder`, each with these arguments, and kills those that are left at the end."""

    def __init__(self, folder, *arguments):
        super().__init__()
        self._folder = folder
        self._command = [sys.executable, "-m", "turnbuckle", "worker", *map(str, arguments)]

    async def start(self):
        """Returns the process once it is ready. What it prints goes to the file at `process.log`."""
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log", delete=False) as log:
            process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        process.log = Path(log.name)
        while "on the task queue" not in process.log.read_text():
            assert process.poll() is None, process.log.read_text()
            await asyncio.sleep(0.05)
        return process
