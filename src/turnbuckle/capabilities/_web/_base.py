"""What the web capabilities share: their effect, their limits, and how their arguments are checked."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias, TypeVar

import msgspec

from turnbuckle.capabilities.abstract import AbstractCapability, NativeToolSource
from turnbuckle.capabilities.native_or_local import NativeOrLocalTool
from turnbuckle.exceptions import MissingExtraError, ToolFailed, UserError
from turnbuckle.messages import ToolCallPart
from turnbuckle.native_tools import AbstractNativeTool
from turnbuckle.policy._hosts import HostScope
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

N = TypeVar("N", bound=AbstractNativeTool)
Domains: TypeAlias = Sequence[str] | None

NETWORK = "network.access"


class WebCapability(NativeOrLocalTool[Any]):
    """The base of the web capabilities. It grants `network.access` to local tools with no other effect."""

    # Specs give the constructor's own arguments.
    from_spec = vars(AbstractCapability)["from_spec"]

    def _standby(self, tool: Tool) -> Tool:
        only_network = {NETWORK}.issuperset(tool.effects)
        effects = (NETWORK, *tool.effects)
        return super()._standby(tool.replace(effects=effects, brings_grant=only_network, untrusted=True))


def native_tool(native: NativeToolSource | bool, kind: type[N], **options: Any) -> NativeToolSource | bool:
    """Return the value of `native=`, with True replaced by a tool that has these options."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    for name, value in given.items():
        if isinstance(value, list | tuple) and not value and name.startswith("allowed_"):
            raise UserError(f"{name} is empty, which would allow nothing. Leave it out to allow all.")
        if name.startswith("max_"):
            check_positive(name, value)
    try:
        tool = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{kind.__name__.removesuffix('Tool')} was given a bad value: {error}.") from None
    if given and not isinstance(native, bool):
        raise UserError(f"Set {', '.join(given)} on the tool that native= gives, or use native=True.")
    return tool if native is True else native


def check_positive(name: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise UserError(f"{name} is a number above zero, not {value!r:.80}.")


def check_unlimited(local: Any, **limits: Any) -> None:
    """Refuse limits that are given with the user's own local tool, since we could not enforce them."""
    if local and (names := [name for name, value in limits.items() if value]):
        raise UserError(f"{', '.join(names)} cannot be enforced on your own local tool. Drop one of the two.")


def check_extra(feature: str, module: str) -> None:
    if find_spec(module) is None:
        raise MissingExtraError(feature, "web")


def check_uses(ctx: RunContext[Any], max_uses: int | None) -> None:
    """Enforce `max_uses`. Calls are counted in the transcript, to cover parallel calls and resumes."""
    if max_uses is not None:
        parts = (part for message in ctx.messages if message.run_id == ctx.run_id for part in message.parts)
        calls = [p.tool_call_id for p in parts if type(p) is ToolCallPart and p.tool_name == ctx.tool_name]
        if ctx.tool_call_id in calls[max_uses:]:
            raise ToolFailed(f"This tool has had its {max_uses} uses for this turn.")


def domain_scope(allowed: Domains, blocked: Domains) -> HostScope:
    """Return the hosts that these lists allow. Each domain includes its subdomains."""

    def patterns(domains: Sequence[str]) -> list[str]:
        if odd := next((domain for domain in domains if "/" in domain), None):
            raise UserError(f"A local tool takes plain domains such as 'example.com', not {odd!r}.")
        below = (f"*.{domain}" for domain in domains if not domain.startswith(("*", "[")))
        return [*domains, *below]

    return HostScope(patterns(allowed) if allowed else None, patterns(blocked or ()))


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n\n[Cut off after {limit} characters.]"
