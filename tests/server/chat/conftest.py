import subprocess
from pathlib import Path

import pytest

from tests.server.chat.desk import Desk, Page
from tests.store.conftest import connect  # noqa: F401

CLIENTS = Path(__file__).parents[3] / ".tools" / "chat-clients"


@pytest.fixture
def desk():
    desk = Desk()
    yield desk
    desk.go_on.set()


@pytest.fixture(scope="module")
def node():
    if not (CLIENTS / "installed").exists():
        pytest.skip("The chat clients are not installed. Run scripts/setup/chat-clients.")
    command = [CLIENTS / "node" / "bin" / "node", Path(__file__).with_name("browser.mjs"), CLIENTS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


@pytest.fixture(params=["ag-ui", "ai6", "ai7"])
def browse(request, node):
    """`await browse(server, "ann")` opens a page on her thread, in each of the clients."""

    async def browse(server, user, *, reload=False, path="/v1/chat/{}/desk", headers=None):
        page = Page(node, request.param)
        url = server.url + path.format("ag-ui" if request.param == "ag-ui" else "ai-sdk")
        page.opened = await page.do("open", request.param, url, "t", headers or {"x-user": user}, reload)
        return page

    return browse
