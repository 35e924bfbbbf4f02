"""A server that is only a gate, on a thread of its own, and a lead who answers through its API."""

import json
import socket
import threading
import urllib.request
from contextlib import contextmanager

import pytest
import uvicorn

from tests.runtimes.clis.rig import eventually
from turnbuckle import sessions
from turnbuckle._sync import run_sync
from turnbuckle.gate import Gate
from turnbuckle.policy import Policy
from turnbuckle.server import AgentServer, Token
from turnbuckle.store import open_store

POLICY = """
tools:
  "*refund": {effects: [payments.refund], target: order_id}
grants:
  - {effect: payments.refund, when: {amount: {max: 50}}}
  - {effect: shell.execute, targets: ["./act granted*", "./act crash", "./act fail"]}
  - {effect: file.write, targets: ["workspace/src/**"]}
deny:
  - {effect: payments.refund, when: {amount: {min: 5000}}}
  - {effect: shell.execute, when: {command: {matches: "*forbidden*"}}}
"""
TOKENS = {
    "dev": Token("dev", "dev-secret-0123456789", ["run"]),
    "other": Token("other", "other-secret-0123456789", ["run"]),
    "rival": Token("rival", "rival-secret-0123456789", ["run"], tenant="rival"),
    "lead": Token("lead", "lead-secret-0123456789", ["approve"]),
}


class Office:
    def __init__(self, folder):
        self.policy_file, self.store_file = folder / "policy.yaml", folder / "gate.db"
        self.policy_file.write_text(POLICY)
        self.store = open_store(self.store_file)

    @contextmanager
    def running(self):
        app = AgentServer(policy=Policy.from_file(self.policy_file), store=self.store, tokens=TOKENS.values())
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._thread = threading.Thread(target=self._server.run, args=[[listener]])
            self._thread.start()
            try:
                eventually(lambda: self._server.started)
                yield self
            finally:
                self.stop()
                run_sync(self.store.close())

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def gate(self, who="dev"):
        return Gate.connect(self.url, token=TOKENS[who].secret)

    def local_gate(self):
        return Gate(Policy.from_file(self.policy_file), store=self.store)

    def send(self, path, body=None, by="dev", **headers):
        headers |= {"Authorization": f"Bearer {TOKENS[by].secret}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            with refusal:
                return json.load(refusal)

    def inbox(self):
        """Each waiting call, with its session's id."""
        waiting = self.send("/v1/pending", by="lead")["sessions"]
        return [call | {"session_id": each["session_id"]} for each in waiting for call in each["calls"]]

    def answer(self, kind="approved", **more):
        """Answer the one waiting call, and return it."""
        [call] = self.inbox()
        body = {"session_id": call["session_id"], "answers": {call["id"]: {"kind": kind, **more}}}
        assert self.send("/v1/answers", body, by="lead").get("pending") == []
        return call

    def change(self, **args):
        """Approve the one waiting call with other arguments."""
        from turnbuckle import ToolApproved

        [call] = self.inbox()
        answers = {call["id"]: ToolApproved(by="lead", override_args=args)}
        run_sync(sessions.answer(self.store, call["session_id"], answers))

    def receipts(self):
        ids = [each.id for each in reversed(run_sync(self.store.sessions()))]
        return [receipt for id in ids for receipt in run_sync(sessions.receipts(self.store, id))]

    def statuses(self):
        return [receipt.status for receipt in self.receipts()]


@pytest.fixture
def office(tmp_path):
    with Office(tmp_path).running() as office:
        yield office
