from tests.llm.conftest import api  # noqa: F401
