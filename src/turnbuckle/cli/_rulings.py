"""Decides calls without running them, for `policy check`, `policy test` and `policy replay`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypedDict

from cyclopts import Parameter
from msgspec.structs import replace

from turnbuckle._documents.file import read
from turnbuckle._text import did_you_mean
from turnbuckle.adapters.clis._dialects import DIALECTS, Event
from turnbuckle.cli._options import load
from turnbuckle.exceptions import ModelRetry, ToolFailed, UserError
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._decide import Circumstances, Ruling, decide
from turnbuckle.gate._request import CallRequest
from turnbuckle.policy import Action, Decision, Policy, Principal, RunnerCapabilityMatrix, ToolTerms
from turnbuckle.policy._arguments import check_number
from turnbuckle.policy._shapes import PolicyFile
from turnbuckle.turn.shared import Account

if TYPE_CHECKING:
    from turnbuckle.agent import Agent
    from turnbuckle.tools import Tool

PolicyArgument = Annotated[str, Parameter(help="A policy file, or an agent whose policy is meant.")]

_AGENT_KEYS = {"model", "llm", "policy", "instructions", "capabilities"}


def rule(
    policy: Policy,
    action: Action,
    matrices: Sequence[RunnerCapabilityMatrix],
    total: Callable[[Account], Decimal],
    spent: Set[str] = frozenset(),
) -> Ruling:
    """Return the gate's ruling on a first attempt, given the `total` of each budget account."""
    request = CallRequest(
        tool_name=action.tool_name,
        effects=action.effects,
        targets=action.targets,
        values=action.args,
        requires_approval=action.requires_approval,
        brings_grant=action.brings_grant,
    )
    costs = policy.charges(action)
    accounts = [] if isinstance(costs, Decision) else [cost.charge.account for cost in costs]
    given = Circumstances(
        now=action.now or datetime.now(UTC),
        principal=action.principal,
        labels=action.labels,
        prompts=action.prompts,
        spent=spent,
        totals={account: total(account) for account in accounts},
    )
    return decide(request, Authority(policy, tuple(matrices), action.session_ids), given)


class Call(TypedDict, total=False):
    """A call as a person describes it, in options or in a file."""

    tool: str
    args: Mapping[str, Any]
    effects: Sequence[str]
    targets: Sequence[str]
    principal: str
    tenant: str
    prompt: str
    after_untrusted: bool
    spent: str
    runtime: str


@dataclass(frozen=True)
class Rules:
    """A policy, and the agent that it belongs to if one was named."""

    policy: Policy
    """The policy in enforce mode, even if its file says to observe."""
    observes: bool = False
    agent: Agent[Any, Any] | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    matrices: Sequence[RunnerCapabilityMatrix] = ()

    @classmethod
    def load(cls, reference: str) -> Self:
        if not _names_an_agent(reference):
            policy = Policy.from_file(reference)
            return cls(dataclasses.replace(policy, mode="enforce"), policy.mode == "observe")
        from turnbuckle.runtime._builder import default_context_builder

        agent = load(reference)
        from turnbuckle.host._turn import Turn

        setup = Turn.of(default_context_builder.build_context(agent, "...")).setup
        tools = {bound.definition.name: bound.tool for bound in setup.compiled.bound_tools.values()}
        policy = dataclasses.replace(setup.policy, mode="enforce")
        return cls(policy, setup.policy.mode == "observe", agent, tools, setup.runner.matrices(policy))

    def judge(self, call: Call) -> tuple[Action, Ruling]:
        """Decide the call. Raises `UserError` if its description is incomplete."""
        person, tenant = call.get("principal"), call.get("tenant")
        action = replace(
            self._describe(call),
            session_ids=("check",),
            principal=Principal(person or "someone", tenant=tenant) if person or tenant else None,
            labels=("a tool's result",) if call.get("after_untrusted") else (),
            prompts=lambda: [call.get("prompt", "")],
            now=datetime.now(UTC),
        )
        spent = check_number("`spent`", call.get("spent", 0))
        matrices = self.matrices
        if "runtime" in call or not matrices:
            matrices = [self.policy.matrix(call.get("runtime", "native"))]
        return action, rule(self.policy, action, matrices, lambda _: spent)

    def _describe(self, call: Call) -> Action:
        name, args = call.get("tool", ""), call.get("args", {})
        if "effects" in call:
            action = foreign_action(name, ToolTerms(call["effects"]), args)
        elif name in self.tools:
            action = _own_action(self.tools[name], args)
        elif terms := self.policy.tool(name):
            action = foreign_action(name, terms, args)
        elif name and (dialect := DIALECTS.get(call.get("runtime", ""))):
            tool = dialect.tool(Event(dialect.before, "check", str(Path.cwd()), name, dict(args)))
            action = foreign_action(name, tool.terms, args)
            action = replace(action, targets=tool.targets(args), folder=tool.folder)
        elif name:
            known = [*self.tools, *self.policy.tools]
            hint = f" {did_you_mean(name, known)}" if known else ""
            raise UserError(f"The effects of the tool {name!r:.80} are not known, so give them.{hint}")
        else:
            raise UserError("Name the call's tool, or give its effects.")
        return replace(action, targets=tuple(call["targets"])) if "targets" in call else action


def foreign_action(name: str, terms: ToolTerms, args: Mapping[str, Any]) -> Action:
    return Action(
        tool_name=name,
        effects=terms.effects,
        targets=terms.targets(args),
        requires_approval=terms.requires_approval,
        args=args,
    )


def _own_action(tool: Tool, sent: Mapping[str, Any]) -> Action:
    try:
        args = tool.validate(sent)
        targets = tool.targets(args)
    except (ModelRetry, ToolFailed) as error:
        raise UserError(f"{tool.name} does not take these arguments. {error}") from None
    return Action(
        tool_name=tool.name,
        effects=tool.effects,
        targets=targets,
        requires_approval=tool.requires_approval,
        brings_grant=tool.brings_grant,
        args=tool.as_in_schema(args),
    )


def _names_an_agent(reference: str) -> bool:
    if reference.endswith(".py") or (":" in reference and not Path(reference).exists()):
        return True
    data, _ = read(reference, "A policy file")
    if not isinstance(data, Mapping) or data.keys() & (PolicyFile.__annotations__.keys() - {"tools"}):
        return False
    return isinstance(data.get("tools"), list) or bool(data.keys() & _AGENT_KEYS)
