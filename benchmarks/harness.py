"""Starts the mock and the drivers, and takes interleaved samples that the mock's counts vouch for."""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

HERE = Path(__file__).parent
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "PRAISONAI_TELEMETRY_DISABLED": "true",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LANGSMITH_TRACING": "false",
}


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int = 1
    turns: int = 1
    concurrent: int = 1
    result_bytes: int = 0
    argument_bytes: int = 0
    deltas: int = 0
    builds: int = 0
    delay: float = 0
    pace: float = 0
    cold: bool = False
    per_delta: bool = False
    samples: int = 15
    peer_samples: int = 3
    patience: int = 180


@dataclass(frozen=True)
class Driver:
    name: str
    script: str = "with_turnbuckle"
    python: str = sys.executable
    options: dict = field(default_factory=dict, hash=False)

    @property
    def is_peer(self):
        return self.python != sys.executable


class DriverFailed(Exception):
    pass


@dataclass(frozen=True)
class Mock:
    url: str
    secure_url: str
    authority_file: str
    https: bool = False

    def call(self, path, body=None):
        with urllib.request.urlopen(self.url + path, body and json.dumps(body).encode()) as response:
            return json.load(response)

    @contextmanager
    def process(self, driver):
        env = {**os.environ, **TELEMETRY_OFF, "BENCHMARK_OPTIONS": json.dumps(driver.options)}
        env |= {f"{vendor}_API_KEY": "dummy" for vendor in ("OPENAI", "ANTHROPIC", "GEMINI")}
        url = self.secure_url if self.https else self.url
        env |= {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "GOOGLE_GEMINI_BASE_URL": url}
        env |= {"SSL_CERT_FILE": self.authority_file} if self.https else {}
        command = [driver.python, HERE / "drivers" / f"{driver.script}.py"]
        with tempfile.TemporaryDirectory() as folder, Path(folder, "stderr").open("w+") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as child:
                child.errors = errors
                try:
                    yield child
                finally:
                    child.kill()

    def sample(self, child, workload):
        """What the driver used, once the mock has confirmed that it did all the work and no more."""
        self.call("/plan", asdict(workload))
        print(json.dumps(asdict(workload)), file=child.stdin, flush=True)
        line = next((line for line in child.stdout if line.startswith("sample ")), None)
        finished = time.perf_counter()
        if line is None:
            if child.wait() == -signal.SIGALRM:
                raise DriverFailed(f"it took over {workload.patience} s")
            child.errors.seek(0)
            raise DriverFailed(child.errors.read().strip().rpartition("\n")[2][:200])
        turns = 0 if workload.builds else workload.turns * workload.concurrent
        expected = {"requests": turns * (workload.steps + 1), "results": turns * workload.steps}
        counts = self.call("/counts")
        sent = counts.pop("bytes")
        if counts != expected:
            raise DriverFailed(f"the mock counted {counts}, not {expected}")
        used = json.loads(line.removeprefix("sample "))
        units = workload.builds or workload.turns * (workload.deltas if workload.per_delta else 1)
        return {**used, "seconds": used["cpu"] / units, "sent": sent, "finished": finished}

    def cold_sample(self, driver, workload):
        began = time.perf_counter()
        with self.process(driver) as child:
            used = self.sample(child, workload)
        return {**used, "seconds": used["finished"] - began}

    def measure(self, workload, drivers):
        """Each driver's medians, and its seconds by round. Drivers take turns, so drift hits all alike."""
        samples = {driver: {} for driver in drivers}
        warm_up = replace(workload, steps=min(workload.steps, 3), turns=20, concurrent=1, delay=0, pace=0)
        warm_up = replace(warm_up, deltas=min(workload.deltas, 10), result_bytes=0, argument_bytes=0)
        stride = workload.samples / workload.peer_samples
        with_peers = {0} | {1 + int((n + 0.5) * stride) for n in range(workload.peer_samples)}
        with ExitStack() as stack:
            children = {d: None if workload.cold else stack.enter_context(self.process(d)) for d in drivers}
            for number, task in enumerate(
                [workload if workload.cold else warm_up, *[workload] * workload.samples]
            ):
                for driver in [d for d in samples if not d.is_peer or number in with_peers]:
                    try:
                        child = children[driver]
                        used = self.sample(child, task) if child else self.cold_sample(driver, task)
                        if number:  # the first round only warms up
                            samples[driver][number] = used
                    except DriverFailed as failure:
                        if not driver.is_peer:
                            raise
                        print(f"{driver.name} did not finish {workload.name!r}: {failure}", file=sys.stderr)
                        del samples[driver]
        return {
            driver.name: {
                key: statistics.median(sample[key] for sample in taken.values())
                for key in ("seconds", "peak", "sent")
            }
            | {"rounds": {number: sample["seconds"] for number, sample in taken.items()}}
            for driver, taken in samples.items()
        }


@contextmanager
def mock_api():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    with (
        tempfile.NamedTemporaryFile() as authority,
        subprocess.Popen(
            [sys.executable, HERE / "mock_api.py", authority.name], stdout=subprocess.PIPE
        ) as server,
    ):
        try:
            plain, secure = map(int, server.stdout.readline().split())
            yield Mock(f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{secure}", authority.name)
        finally:
            server.kill()


def ratio(one, other):
    """The median of each round's ratio. Two separate medians may come from a fast and a slow spell."""
    above, below = one["rounds"], other["rounds"]
    return statistics.median(above[number] / below[number] for number in above.keys() & below.keys())


def show(seconds):
    unit, scale = next(pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 0)) if seconds >= pair[1])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
