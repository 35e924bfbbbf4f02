"""Keeps every test away from the developer's keys, logins and home folder."""

import io
import os
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_FOREIGN = re.compile(
    r"^(OPENAI|ANTHROPIC|CLAUDE|CODEX|GEMINI|GOOGLE|AZURE|AWS|OLLAMA|LMSTUDIO|VLLM|OPENROUTER|XAI|OTEL|XDG"
    r"|CLOUD_ML|CLOUDSDK|GCE|GCLOUD|GROQ|MISTRAL|DEEPSEEK|TOGETHER|FIREWORKS|CEREBRAS|MOONSHOT"
    r"|TURNBUCKLE(?!_TEST_))|_API_KEY$|_TOKEN$|_PROXY$",
    re.IGNORECASE,
)
_EXAMPLES = str(Path(__file__).parents[1] / "examples")
_NO_METADATA_LOOK_UPS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",
}


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if _FOREIGN.search(name)]:
            patch.delenv(name)
        for name, value in _NO_METADATA_LOOK_UPS.items():
            patch.setenv(name, value)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _providers_rules():
    """Every scripted API refuses what a provider would, unless a test says `strict=False`."""
    from turnbuckle.testing import ScriptedAPI

    ScriptedAPI.strict = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture
def api(monkeypatch):
    """A scripted model API that every vendor's variables point at. Give it steps with `add`."""
    from turnbuckle.testing import ScriptedAPI

    with ScriptedAPI([]) as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        yield api


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """A folder with the first release's package in it. A script that is run from there imports that one."""
    release, folder = "add8130", tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", release, "src"], cwd=Path(__file__).parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"The released source comes from commit {release}, which this checkout lacks.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path_factory):
    """Loading a user's file puts its folder on the path and its module in the cache."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith((str(tmp_path_factory.getbasetemp()), _EXAMPLES)):
            del sys.modules[name]
