"""`Gate.connect` and the routes behind it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.adapters.office import TOKENS
from tests.runtimes.clis.rig import eventually
from turnbuckle import RunContext, ToolFailed, UserError
from turnbuckle.gate import (
    Admitted,
    CallDenied,
    CallWaiting,
    ForeignTool,
    Gate,
    GateUnavailableError,
    Waiting,
)

pytestmark = pytest.mark.slow

CALL = {"session_id": "s", "tool": "refund", "args": {"order_id": "A-17", "amount": 50}}


def guarded(gate, paid, **options):
    @gate.guard(**{"effects": ["payments.refund"], "target": "order_id"} | options)
    def pay_back(ctx: RunContext, order_id: str, amount: Decimal) -> str:
        if amount == 1:
            raise ToolFailed("Too little.")
        paid.append(amount)
        if amount == 2:
            raise ConnectionError("The bank hung up.")
        return f"{ctx.principal.id} refunded {amount}"

    return pay_back


def test_a_guarded_function_runs_is_denied_and_waits(office):
    pay_back = guarded(gate := office.gate(), paid := [])
    with gate.session("s"):
        assert pay_back("A-17", "49.99") == "dev refunded 49.99"
        with pytest.raises(CallDenied):
            pay_back("A-17", 9000)
        with pytest.raises(CallWaiting) as waiting:
            pay_back("A-17", 700)
        assert office.answer()["id"] == waiting.value.question.id
        pay_back("A-17", 700)
        with pytest.raises(CallWaiting):
            pay_back("A-17", 700)
        office.change(order_id="A-17", amount=60)
        pay_back("A-17", 700)
    assert paid == [Decimal("49.99"), 700, 60]


def test_only_an_error_that_may_have_acted_leaves_a_doubt(office):
    pay_back = guarded(gate := office.gate(), paid := [])
    with gate.session("s"):
        for amount, error in [(1, ToolFailed), (2, ConnectionError), (3, CallWaiting)]:
            with pytest.raises(error):
                pay_back("A-17", amount)
    assert paid == [2]
    assert "The bank hung up." in office.receipts()[-1].reason


def test_changed_arguments_are_refused_if_only_the_client_could_find_their_target(office):
    pay_back = guarded(gate := office.gate(), paid := [], target=lambda args: args["order_id"].upper())
    with gate.session("s"):
        with pytest.raises(CallWaiting):
            pay_back("a-17", 700)
        office.change(order_id="b-1", amount=700)
        with pytest.raises(CallDenied, match="changed the arguments"):
            pay_back("a-17", 700)
    assert paid == []


def test_the_servers_policy_outranks_the_terms_that_a_client_declares(office):
    call = CALL | {"args": {"amount": 9000}, "terms": {"effects": []}}
    assert office.send("/v1/gate/admit", call)["status"] == "denied"
    assert office.send("/v1/gate/admit", CALL | {"tool": "launch"})["pending"][0]["effects"] == [
        "tool.unknown"
    ]


def test_a_retried_request_never_admits_twice(office):
    def admit(_=None):
        return office.send("/v1/gate/admit", CALL, **{"Idempotency-Key": "k"})

    with ThreadPoolExecutor() as threads:
        first, *others = threads.map(admit, range(4))
    assert first["status"] == "admitted"
    assert others == [first] * 3
    for _ in range(2):
        office.send(
            "/v1/gate/report", {"session_id": "s", "attempt_id": first["attempt_id"], "outcome": "passed"}
        )
    assert admit()["status"] == "denied"
    assert office.statuses() == ["passed"]


async def test_the_client_retries_a_request_whose_reply_was_lost(office):
    replies = []

    async def relay(reader, writer):
        from_server, to_server = await asyncio.open_connection(*office.url[7:].split(":"))

        async def forward():
            while data := await reader.read(2**16):
                to_server.write(data)

        forwarding = asyncio.create_task(forward())
        replies.append(await from_server.readuntil(b"}}"))
        writer.write(replies[-1] if len(replies) > 1 else b"")
        forwarding.cancel()
        writer.close()
        to_server.close()

    async with await asyncio.start_server(relay, "127.0.0.1") as proxy:
        url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        session = Gate.connect(url, token=TOKENS["dev"].secret).session("s")
        admission = await session.admit(ForeignTool("refund"), CALL["args"])
    assert isinstance(admission, Admitted)
    assert [admission.id.encode() in reply for reply in replies] == [True, True]


def test_a_retry_is_told_again_what_a_person_reported(office):
    for _ in range(2):
        office.send("/v1/gate/admit", CALL)
    office.answer("outcome", value="It went through.")
    for _ in range(2):
        reply = office.send("/v1/gate/admit", CALL, **{"Idempotency-Key": "k"})
        assert reply == {"status": "reported", "result": "It went through."}


def test_a_call_that_is_never_reported_ends_in_doubt_and_a_late_report_settles_it(office):
    attempt = office.send("/v1/gate/admit", CALL | {"report_within": 0.01})["attempt_id"]
    eventually(office.inbox)
    assert office.inbox()[0]["kind"] == "outcome_unknown"
    assert office.send("/v1/gate/admit", CALL)["status"] == "waiting"
    office.send("/v1/gate/report", {"session_id": "s", "attempt_id": attempt, "outcome": "nothing_happened"})
    assert office.inbox() == []


@pytest.mark.parametrize("where", ["gate", "local_gate"])
async def test_waiting_ends_with_the_answer_and_admits_nothing(office, where):
    session = getattr(office, where)().session("s")
    waiting = await session.admit(ForeignTool("refund"), {"amount": 700})
    assert not await session.wait(waiting.questions[0].id, 0)
    answered = asyncio.create_task(session.wait(waiting.questions[0].id, 60))
    await asyncio.to_thread(office.answer)
    assert await answered
    assert office.receipts() == []


@pytest.mark.parametrize("where", ["gate", "local_gate"])
async def test_a_result_with_no_json_form_is_still_a_success(office, where):
    session, order = getattr(office, where)().session("s"), {"lines": []}
    order["lines"].append({"order": order})
    admission = await session.admit(ForeignTool("refund"), CALL["args"], call_id="1")
    await session.report(admission.id, result=order)
    assert office.statuses() == ["passed"]
    assert "already ran" in (await session.admit(ForeignTool("refund"), CALL["args"], call_id="1")).value


async def test_a_report_by_arguments_matches_only_what_was_admitted(office):
    session = office.gate().session("s")
    await session.admit(ForeignTool("refund"), CALL["args"])
    assert not await session.report_call("refund", CALL["args"] | {"amount": 51})
    assert isinstance(await session.admit(ForeignTool("refund"), CALL["args"] | {"amount": 1}), Waiting)
    assert await session.report_call("refund", CALL["args"])
    assert office.statuses() == ["passed"]


def test_callers_reach_only_what_is_theirs(office):
    attempt = office.send("/v1/gate/admit", CALL)["attempt_id"]
    report = {"session_id": "s", "attempt_id": attempt, "outcome": "nothing_happened"}
    assert office.send("/v1/gate/admit", CALL, by="lead")["error"] == "missing_scope"
    assert office.send("/v1/gate/admit", CALL | {"principal": "lead"})["error"] == "invalid_request"
    assert office.send("/v1/gate/admit", CALL, by="rival")["error"] == "no_session"
    assert office.send("/v1/gate/report", report, by="rival")["error"] == "no_session"
    assert "only they may report" in office.send("/v1/gate/report", report, by="other")["message"]
    assert office.receipts() == []


@pytest.mark.parametrize(
    "fault",
    [
        {"tool": "two\nlines"},
        {"terms": {"effects": ["file.*"]}},
        {"terms": {"effects": [], "target": ["a..b"]}},
        {"folder": "relative"},
        {"report_within": 0},
        {"args": []},
    ],
    ids=str,
)
def test_a_bad_call_is_refused_with_its_reason(office, fault):
    assert office.send("/v1/gate/admit", CALL | fault)["error"] in ("invalid_request", "refused")
    assert office.inbox() == office.receipts() == []


@pytest.mark.parametrize(
    "amount", [float("nan"), "\ud800", "\0", None, 10**400], ids=lambda each: f"{each!a:.9}"
)
def test_an_odd_value_is_never_granted(office, amount):
    reply = office.send("/v1/gate/admit", CALL | {"args": {"order_id": "A-17", "amount": amount}})
    assert reply.get("status", reply.get("error")) in ("denied", "invalid_request")


def test_a_dead_gate_and_a_wrong_token_refuse(office):
    pay_back = guarded(gate := Gate.connect(office.url, token="not-the-right-secret"), paid := [])
    with gate.session("s"):
        with pytest.raises(UserError, match="refused the request"):
            pay_back("A-17", 50)
        office.stop()
        with pytest.raises(GateUnavailableError):
            pay_back("A-17", 50)
    assert paid == []


def test_the_routes_are_in_the_openapi_document(office):
    document = office.send("/openapi.json")
    assert {f"/v1/gate/{name}" for name in ("admit", "report", "wait")} <= document["paths"].keys()
    assert "attempt_id" in document["components"]["schemas"]["GateDecision"]["properties"]
