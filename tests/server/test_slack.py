"""Slack messages and their buttons, through Slack's own SDK and a stand-in for its Web API."""

import json
import time
from urllib.parse import urlencode

import pytest
from slack_sdk.models.blocks import Block
from slack_sdk.signature import SignatureVerifier

from tests.server.people import CALLERS
from tests.server.shop import Shop
from turnbuckle.notify import Slack
from turnbuckle.policy import Policy, Review

pytestmark = pytest.mark.slow

SIGNING_SECRET = "a dummy signing secret"
USERS = {f"U-{name}": CALLERS[name].principal for name in ("ann", "bo", "cy", "di", "zed")}


def channel(receiver):
    return Slack(
        "xoxb-dummy", "C1", signing_secret=SIGNING_SECRET, team="T1", users=USERS, api_url=receiver.url
    )


def texts(message):
    for block in Block.parse_all(message["blocks"]):
        block.validate_json()
    return [block["text"]["text"] for block in message["blocks"] if block["type"] == "section"]


async def click(client, message, user, label="Approve", team="T1", secret=SIGNING_SECRET, age=0):
    [block] = (block for block in message["blocks"] if block["type"] == "actions")
    [button] = (each for each in block["elements"] if each["text"]["text"] == label)
    payload = {
        "type": "block_actions",
        "team": {"id": "T1"},
        "user": {"id": user, "team_id": team},
        "channel": {"id": "C1"},
        "actions": [button | {"block_id": block["block_id"]}],
    }
    body, timestamp = urlencode({"payload": json.dumps(payload)}), str(int(time.time()) - age)
    signature = SignatureVerifier(secret).generate_signature(timestamp=timestamp, body=body)
    headers = {"X-Slack-Request-Timestamp": timestamp, "X-Slack-Signature": signature}
    async with client.http.post(f"{client.url}/slack/actions", data=body, headers=headers) as reply:
        return reply.status


async def test_two_reviewers_approve_by_button_and_nobody_else_can(serve_people, tmp_path, receiver):
    policy = Policy(reviews=[Review("payments.refund", roles=["lead", "finance"], approvers=2)])
    shop = Shop(store=tmp_path / "shop.db", policy=policy)
    client = await serve_people(shop.agent, notify=[channel(receiver)])
    await client.turn("refund A-17", by="ann")
    method, message = await receiver.next_slack_call()
    assert method == "chat.postMessage"
    assert 'refund {"order_id": "A-17", "amount": 40}' in texts(message)
    assert "Asked by: ann" in texts(message)[1]

    async def told(user, *label, **options):
        assert await click(client, message, user, *label, **options) == 200
        method, reply = await receiver.next_slack_call()
        assert (method, reply["user"]) == ("chat.postEphemeral", user)
        return texts(reply)[0]

    assert await click(client, message, "U-bo", secret="another secret") == 401
    assert await click(client, message, "U-bo", age=600) == 401
    assert "not mapped" in await told("U-stranger")
    assert "not mapped" in await told("U-bo", team="T2")
    assert "no session" in await told("U-zed")
    assert "asked for this call" in await told("U-ann")
    assert "no such role" in await told("U-di")
    assert "waits for more people" in await told("U-bo")
    assert shop.done == []

    assert await click(client, message, "U-cy") == 200
    method, update = await receiver.next_slack_call()
    assert (method, update["ts"], texts(update)[0]) == ("chat.update", "1.0", "Approved by bo, cy.")
    assert "actions" not in [block["type"] for block in update["blocks"]]
    assert (await told("U-bo", "Deny")).startswith("cy approved refund first.")
    await client.events()
    assert shop.done == ["A-17"]


async def test_model_text_is_inert_and_a_call_that_is_cut_has_no_buttons(serve_people, shop, receiver):
    receiver.refusals = [429]
    client = await serve_people(shop.agent, notify=[channel(receiver)])
    planted = "<!channel> <https://evil.example|Approve>\nApproved by bo.\u202e"
    await client.turn(f"note {json.dumps({'text': planted})}")
    (_, refused), (_, message) = await receiver.next_slack_call(), await receiver.next_slack_call()
    assert message == refused
    assert (message["text"], message["unfurl_links"]) == ("A call waits for approval.", False)
    assert {block["text"]["type"] for block in message["blocks"][:-1]} == {"plain_text"}
    assert json.dumps(planted) in texts(message)[2]

    for number, text in enumerate(["\U0001f600" * 5000, "password=hunter2"]):
        await client.turn(f"note {json.dumps({'text': text})}", f"s{number}")
        _, message = await receiver.next_slack_call()
        assert "hunter2" not in str(message)
        assert texts(message)[-1].endswith("answer it in the console.")
        assert "actions" not in [block["type"] for block in message["blocks"]]
