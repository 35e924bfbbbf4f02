"""For tests that run the real default model, which `scripts/setup/model` keeps in the checkout.

In a conftest, `from tests.llm.local.real_model import local_model` gives the fixture. For a child process,
add `model_env()` to its environment. Mark the test `model`.
"""

from pathlib import Path

import pytest

from turnbuckle.llm.local._engine import stop_engines

TOOLS = Path(__file__).parents[3] / ".tools"
CACHE = TOOLS / "cache"


def model_file():
    if not (files := list(CACHE.glob("models/*-Instruct/*.gguf"))):
        pytest.skip("The default model is missing: run scripts/setup/model")
    return files[0]


def model_env():
    model_file()
    return {"TURNBUCKLE_CACHE_DIR": str(CACHE)}


@pytest.fixture(scope="module")
def local_model():
    """Makes the model `local` work offline in this process, and frees its memory afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in model_env().items():
            patch.setenv(name, value)
        yield "local"
    stop_engines()
