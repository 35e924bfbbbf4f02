"""A real Temporal server on loopback, for any test that needs one.

In a conftest.py or a test module:

    from tests.temporal.server import temporal, temporal_server  # noqa: F401

`temporal` is a client on a task queue of the test's own: `async with TemporalWorker(temporal, [agent])`
serves it. A script can use `with TemporalServer() as server`, and `server.address`.
"""

import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from turnbuckle.temporal import TemporalClient

PROGRAM = Path(__file__).parents[2] / ".tools/bin/temporal"


class TemporalServer:
    """`settings` are the server's dynamic configuration."""

    def __init__(self, settings=()):
        self._settings = dict(settings)

    def __enter__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile()
        command = [PROGRAM, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
        command += [f"--dynamic-config-value={name}={value}" for name, value in self._settings.items()]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def _wait_until_ready(self):
        check = [PROGRAM, "workflow", "count", f"--address={self.address}"]
        deadline = time.monotonic() + 60
        while subprocess.run(check, capture_output=True).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                raise RuntimeError(f"Temporal did not start: {self._log.read().decode()}")
            time.sleep(0.1)


@pytest.fixture(scope="session")
def temporal_server():
    if not PROGRAM.exists():
        pytest.skip("Temporal is not installed. Run scripts/setup/temporal.")
    # Short histories, so that turns which wait also go through continue-as-new.
    with TemporalServer({"limit.historyCount.suggestContinueAsNew": 30}) as server:
        yield server


@pytest.fixture
async def temporal(temporal_server):
    return await TemporalClient.connect(temporal_server.address, task_queue=uuid.uuid4().hex)
