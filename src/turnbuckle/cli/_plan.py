"""The commands that describe an agent without running it: `plan` and `schema`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Any

from turnbuckle.agent.spec import AgentSpec
from turnbuckle.cli._options import AgentArgument, JsonOption, ModelOption, RuntimeOption, load
from turnbuckle.cli._terminal import exact, literal, write, write_json
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._decide import Circumstances, Ruling, decide
from turnbuckle.gate._ledger import now
from turnbuckle.gate._request import CallRequest
from turnbuckle.host._compiled import BoundTool
from turnbuckle.host._setup import TurnSetup
from turnbuckle.host._turn import Turn
from turnbuckle.policy import Grant, Policy
from turnbuckle.policy._rule import names_effect
from turnbuckle.runtime import default_context_builder
from turnbuckle.turn.context import PreparedTurnContext

_VERDICTS = {"allow": "runs", "ask": "asks", "deny": "is denied"}


def plan(
    agent: AgentArgument,
    prompt: str = "...",
    /,
    *,
    model: ModelOption = None,
    runtime: RuntimeOption = None,
    json: JsonOption = False,
) -> None:
    """Show what a turn would use and may do. No model is called, no server started and no key needed.

    Args:
        prompt: Accepted so that `plan` can stand in for `run`. It does not change the plan.
    """
    context = default_context_builder.build_context(load(agent, model, runtime), prompt)
    setup = Turn.of(context).setup
    summary = context.to_dict()
    facts = {
        "name": summary["agent_id"],
        **{key: summary[key] for key in ("model_id", "provider", "runtime", "required_features")},
        "tools": [_tool(bound, setup) for bound in setup.compiled.bound_tools.values()],
        "builtin_tools": _builtin_tools(setup) if _offers_its_own_tools(context, setup) else {},
        "capabilities": list(_capabilities(setup)),
        "policy": setup.policy.to_dict(),
        "instructions": summary["system_prompt"],
    }
    if json:
        write_json(facts)
    else:
        write("".join(f"{line}\n" for line in _lines(facts, setup.policy)))


def schema() -> None:
    """Print the JSON Schema of spec files, for editors."""
    write_json(AgentSpec.json_schema())


def _tool(bound: BoundTool, setup: TurnSetup) -> dict[str, Any]:
    tool = bound.tool
    request = CallRequest(
        tool_name=tool.name,
        effects=tool.effects,
        requires_approval=tool.requires_approval,
        brings_grant=tool.brings_grant,
    )
    fate, why = _fate(request, setup)
    return {
        "name": bound.definition.name,
        "description": bound.definition.description,
        "parameters": bound.definition.parameters_json_schema,
        "capability": bound.owner and bound.owner.name,
        "deferred": bool(bound.owner and bound.owner.waits_for),
        "effects": tool.effects,
        "requires_approval": tool.requires_approval,
        "brings_grant": bool(tool.brings_grant and tool.effects and not setup.policy.strict),
        "a_call": fate,
        "why": why,
        "rules": list(_rule_lines(setup.policy, tool.effects)),
    }


def _offers_its_own_tools(context: PreparedTurnContext, setup: TurnSetup) -> bool:
    return context.runtime_metadata.get("builtin_tools") is True and not setup.runner.uses_host_model


def _builtin_tools(setup: TurnSetup) -> dict[str, str]:
    """Return the verdict for each effect, since a CLI's own tools are known only once it has started."""
    effects = ("file.read", "file.write", "shell.execute")
    return {
        effect: _fate(CallRequest(tool_name="built-in", effects=(effect,)), setup)[0] for effect in effects
    }


def _fate(request: CallRequest, setup: TurnSetup) -> tuple[str, str]:
    """Return what the gate would do with the call, and its reason if no conditional rule fits."""
    policy = setup.policy
    conditional = [rule for rule in policy.deny if not isinstance(rule, str) and rule.when]
    always_denied = [rule for rule in policy.deny if rule not in conditional]

    def rule_under(grants: list[Grant]) -> Ruling:
        trial = Policy(grants, always_denied, policy.strict, matrices=policy.matrices)
        authority = Authority(trial, setup.runner.matrices(trial), ())
        return decide(request, authority, Circumstances(now=now()))

    limited = ("targets", "exclude", "expires_at", "max_uses", "session_id", "when")
    usually = rule_under([g for g in policy.grants if not any(getattr(g, term) for term in limited)])
    at_best = rule_under([Grant(effect) for effect in {grant.effect for grant in policy.grants}])
    fate, why = _VERDICTS[usually.verdict], usually.reason
    if at_best.verdict != usually.verdict:
        fate, why = f"{_VERDICTS[at_best.verdict]} where a grant covers it, else {fate}", f"Otherwise: {why}"
    restricted = any(
        rule.is_for(effect) for rule in (*conditional, *policy.budgets) for effect in request.effects
    )
    if restricted and at_best.verdict != "deny":
        fate += ", unless a denial or a budget stops it"
    return f"runs, and its receipt says that it {fate}" if policy.mode == "observe" else fate, why


def _capabilities(setup: TurnSetup) -> Iterator[dict[str, Any]]:
    for part in setup.compiled.parts:
        granted = [
            effect for each in part.changing_toolsets for effect in getattr(each, "_granted_effects", ())
        ]
        yield {
            "name": part.name,
            "deferred": bool(part.waits_for),
            "lists_tools_later": bool(part.changing_toolsets),
            "brings_grant_for": [] if setup.policy.strict else granted,
            "provider_tools": [type(tool).__name__ for tool in part.native_tools if not callable(tool)],
        }


def _lines(facts: dict[str, Any], policy: Policy) -> Iterator[str]:
    if facts["name"]:
        yield f"Agent    {exact(facts['name'])}"
    yield f"Model    {facts['model_id'] or 'none is named'}"
    yield f"Runtime  {facts['runtime']}"
    sections = {
        "Required features": [
            f"{name}: {', '.join(why)}" for name, why in facts["required_features"].items()
        ],
        "Tools": [
            *(line for tool in facts["tools"] for line in _tool_lines(tool)),
            *(f"the runtime's own ({effect}): {fate}" for effect, fate in facts["builtin_tools"].items()),
        ],
        "Capabilities": [_capability_line(capability) for capability in facts["capabilities"]],
        "Policy": list(_policy_lines(policy)),
    }
    for heading, lines in sections.items():
        yield f"\n{heading}"
        yield from (f"  {exact(line)}" for line in lines or ["none"])
    yield f"\nInstructions\n{indent(facts['instructions'] or 'none', '  ')}"


def _tool_lines(tool: dict[str, Any]) -> Iterator[str]:
    notes = [", ".join(tool["effects"]) or "no effects"]
    if tool["capability"]:
        notes.append(f"from {tool['capability']}" + ", which brings its grant" * tool["brings_grant"])
    yield f"{tool['name']} ({'; '.join(notes)}): {tool['a_call']}"
    yield from (f"    {line}" for line in (*tool["rules"], tool["why"]))


def _capability_line(capability: dict[str, Any]) -> str:
    notes = [f"the provider runs {name}" for name in capability["provider_tools"]]
    notes += ["loaded when the model asks"] * capability["deferred"]
    notes += ["lists its tools when a turn starts"] * capability["lists_tools_later"]
    notes += [f"brings a grant for {effect}" for effect in capability["brings_grant_for"]]
    return ": ".join(filter(None, [capability["name"], "; ".join(notes)]))


def _policy_lines(policy: Policy) -> Iterator[str]:
    yield from _rule_lines(policy)
    if policy.strict:
        yield "strict: the agent's tools with no effects ask, and capabilities bring no grants"
    if policy.untrusted == "ask":
        yield "after untrusted text, only a grant with after_untrusted covers a call"
    if policy.mode == "observe":
        yield "observe: every call runs, and its receipt says what the rules would have done"
    if policy.approval_ttl:
        yield f"a question expires after {policy.to_dict()['approval_ttl']:g} s"
    yield from (f"its own matrix for {matrix.runner.id}" for matrix in policy.matrices)


def _rule_lines(policy: Policy, effects: Sequence[str] | None = None) -> Iterator[str]:
    """Yield a line for each rule about one of these effects, or for every rule."""
    kinds: dict[str, Sequence[Any]] = {
        "deny": policy.deny,
        "budget": policy.budgets,
        "grant": policy.grants,
        "review": policy.reviews,
    }
    for kind, rules in kinds.items():
        for rule in rules:
            terms = {"effect": rule} if isinstance(rule, str) else rule.to_dict()
            pattern, id = terms.pop("effect"), terms.pop("id", None)
            if effects is None or any(names_effect(pattern.lower(), each.lower()) for each in effects):
                shown = (f"{key} {literal(value)}" for key, value in terms.items())
                yield f"{kind} {f'{id}: ' if id else ''}{', '.join([pattern, *shown])}"
