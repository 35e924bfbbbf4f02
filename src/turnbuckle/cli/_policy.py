"""The `policy` command. None of it runs a tool or writes to a store."""

from collections import Counter
from collections.abc import Sequence
from json import loads
from typing import Any, Literal, Required, cast

from cyclopts import App

from turnbuckle._documents.file import read
from turnbuckle._documents.place import Place
from turnbuckle._documents.values import Reader
from turnbuckle.cli import _replay
from turnbuckle.cli._dispatch import FAILED
from turnbuckle.cli._options import JsonOption, StoreOfOption, StoreOption, Where
from turnbuckle.cli._rulings import Call, PolicyArgument, Rules
from turnbuckle.cli._terminal import exact, literal, moment, say, write, write_json, write_table
from turnbuckle.exceptions import UserError
from turnbuckle.gate._decide import Ruling

app = App(help="Check a call against a policy, test a policy, or replay stored history under one.")

_OBSERVES = "The policy only observes, so every call runs. This is what it would do if it enforced."


class Case(Call, total=False):
    name: str
    expect: Required[Literal["allow", "ask", "deny"]]
    roles: Sequence[str]
    approvers: int


@app.command
def check(
    policy: PolicyArgument,
    tool: str | None = None,
    args: str = "{}",
    /,
    *,
    effect: list[str] | None = None,
    target: list[str] | None = None,
    principal: str | None = None,
    tenant: str | None = None,
    prompt: str | None = None,
    after_untrusted: bool = False,
    spent: str | None = None,
    runtime: str | None = None,
    json: JsonOption = False,
) -> None:
    """Say whether a call would run, ask or be denied, and why. With no call, only check the file.

    Args:
        tool: One of the agent's tools, or a name that the file's `tools:` covers.
        args: The call's arguments, as a JSON object.
        effect: The call's effects, in place of the tool's own.
        target: The call's targets, in place of those in its arguments.
        principal: Who asks.
        tenant: The tenant of whoever asks.
        prompt: What the user wrote, for `from_user`.
        after_untrusted: Suppose that the session has read untrusted text.
        spent: Suppose that each of the call's budgets already holds this much.
        runtime: Whose matrix applies. By default the agent's, else that of `native`.
    """
    rules = Rules.load(policy)
    if not (tool or effect or target):
        counts = {name: len(getattr(rules.policy, name)) for name in ("grants", "deny", "reviews", "budgets")}
        if json:
            write_json(counts)
        else:
            write(f"The policy is valid ({', '.join(f'{name}: {n}' for name, n in counts.items())}).\n")
        return
    given = {"tool": tool, "args": _json_object(args), "effects": effect, "targets": target, "spent": spent}
    given |= {
        "principal": principal,
        "tenant": tenant,
        "prompt": prompt,
        "runtime": runtime,
    }
    call = {key: value for key, value in given.items() if value is not None}
    action, ruling = rules.judge(cast("Call", call | {"after_untrusted": after_untrusted}))
    if json:
        reviews = [{"roles": each.roles, "approvers": each.approvers} for each in ruling.reviews]
        facts = {"effects": action.effects, "targets": action.targets, "reviews": reviews}
        write_json({"verdict": ruling.verdict, "reason": ruling.reason, **facts})
    else:
        write(f"{ruling.verdict}: {exact(ruling.reason)}\n")
        write(f"  effects: {exact(', '.join(action.effects)) or 'none'}\n")
        write(f"  targets: {', '.join(map(literal, action.targets)) or 'none'}\n")
    if rules.observes:
        say(_OBSERVES)


def _json_object(text: str) -> dict[str, Any]:
    try:
        args = loads(text)
    except (ValueError, RecursionError):
        args = None
    if not isinstance(args, dict):
        raise UserError(f"""The arguments are a JSON object, such as '{{"amount": 50}}', not {text!r:.80}.""")
    return args


@app.command
def test(policy: PolicyArgument, cases: str, /) -> int:
    """Check each call in a file against the verdict that it expects. The exit status is 1 if any differs.

    Args:
        cases: A YAML or JSON list. Each entry describes a call, and has `expect`: allow, ask or deny.
    """
    rules = Rules.load(policy)
    data, origin = read(cases, "A file of cases")
    origin.has_variables = False  # a command under test may well hold ${NAME}
    place = Place(origin)
    if not isinstance(data, list) or not data:
        raise place.error("List the cases, each like '- {tool: refund, args: {amount: 5}, expect: allow}'.")
    failures = []
    for index, case in enumerate(Reader().read(data, Sequence[Case], place)):
        with (place / index).blamed():
            if case["expect"] != "ask" and case.keys() & {"roles", "approvers"}:
                raise UserError("Only a call that asks has roles and approvers. Expect 'ask', or drop them.")
            _, ruling = rules.judge(case)
        if difference := _difference(case, ruling):
            name = case.get("name") or case.get("tool") or ", ".join(case["effects"])
            failures.append(f"{cases}:{origin.lines[index,]}: {name}: {difference}. {ruling.reason}")
    write("".join(f"{exact(failure)}\n" for failure in failures))
    write(f"{len(data) - len(failures)} passed, {len(failures)} failed.\n")
    if rules.observes:
        say(_OBSERVES)
    return FAILED if failures else 0


def _difference(case: Case, ruling: Ruling) -> str | None:
    if ruling.verdict != case["expect"]:
        return f"expected {case['expect']}, got {ruling.verdict}"
    roles = sorted({role for review in ruling.reviews for role in review.roles})
    if sorted(set(case.get("roles", roles))) != roles:
        return f"expected the roles [{', '.join(case['roles'])}], got [{', '.join(roles)}]"
    approvers = max((review.approvers for review in ruling.reviews), default=1)
    if case.get("approvers", approvers) != approvers:
        return f"expected approvers: {case['approvers']}, got {approvers}"
    return None


@app.command
async def replay(
    policy: PolicyArgument,
    /,
    *,
    all: bool = False,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """Show which stored calls this policy would have decided otherwise.

    Args:
        all: List the calls that would not change too.
    """
    rules = Rules.load(policy)
    where = Where.existing(store, agent) if store or agent else Where.choose(None, rules.agent)
    calls = await _replay.replay(rules, where.store)
    if not calls:
        whose = f" of the agent {rules.agent.name!r}" if rules.agent and rules.agent.name else ""
        say(f"Found no calls{whose} in {where.name}. To read another store, pass --store.")
    shown = [call for call in calls if all or call.changed]
    if json:
        write_json(shown)
        return
    if shown:
        write_table(["Time", "Session", "Tool", "Target", "Was", "Would be", "Why"], map(_row, shown))
    changes = Counter(
        "ask other people" if call.was == call.would_be else f"{call.was} to {call.would_be}"
        for call in calls
        if call.changed
    )
    kinds = f" ({', '.join(f'{kind}: {count:,}' for kind, count in changes.most_common())})" * bool(changes)
    write(f"{changes.total():,} of {len(calls):,} stored calls would change{kinds}.\n")


def _row(call: _replay.Replayed) -> list[str]:
    about = [moment(call.time), call.session_id, call.tool_name, ", ".join(call.targets)]
    return [*about, call.was, call.would_be, call.reason]
