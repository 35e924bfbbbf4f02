"""What users install runs outside the checkout, with no extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".tools/wheels"

pytestmark = pytest.mark.slow


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files as they are now, committed, less those that git ignores."""
    if not ((WHEELS / "stamp").exists() and shutil.which("uv") and shutil.which("git")):
        pytest.skip("This needs git, uv and the wheels that scripts/setup/packaging downloads")
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "x", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_an_agent(repository, tmp_path, source):
    offline = ["--no-config", "--no-index", "--find-links", WHEELS]
    if source == "wheel":
        run(
            "uv", "build", *offline, "--python", sys.executable, "--out-dir", "dist", repository, cwd=tmp_path
        )
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        package = f"git+{repository.as_uri()}"
    run("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run("uv", "pip", "install", *offline, "--python", "venv", package, cwd=tmp_path)
    shutil.copytree(ROOT / "examples/support", tmp_path / "support")
    command = [tmp_path / "venv/bin/turnbuckle", "run", "support/agent.yaml", "hi", "--store", "agent.db"]

    waiting = json.loads(run(*command, "--model", "test", "--json", cwd=tmp_path, status=3).stdout)
    assert [call["tool_name"] for call in waiting["pending"]] == ["send_email"]
    assert "pip install '/path/to/turnbuckle[local]'" in run(*command, cwd=tmp_path, status=2).stderr
    assert "PrefixTools" in run(command[0], "schema", cwd=tmp_path).stdout
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/turnbuckle")
    assert (installed / "py.typed").exists()
    assert (installed / "llm/local/smollm2.jinja").exists()
