"""The base of the agent CLI runtimes: finds, starts and stops a CLI, and reports its failures."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from turnbuckle._text import to_json
from turnbuckle.config import REDUCED_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.exceptions import (
    ModelAPIError,
    ModelTimeoutError,
    RuntimeFailedError,
    TurnbuckleWarning,
    UnsupportedSettingWarning,
    UserError,
)
from turnbuckle.llm._failures import Failure, from_status, without
from turnbuckle.llm._providers import is_whole_name
from turnbuckle.llm._refs import split_ref
from turnbuckle.models import check_allow_model_requests
from turnbuckle.runtime._base import Runtime
from turnbuckle.runtime.clis._conversation import Conversation, Launch, Refused, Silent
from turnbuckle.runtime.clis._driver import Driver
from turnbuckle.runtime.clis._options import Options
from turnbuckle.runtime.clis._process import Broken, Exited, Process
from turnbuckle.turn.context import ModelReference, PreparedTurnContext
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.turn.nodes import End

BRIDGED_FEATURES = replace(
    REDUCED_FEATURES,
    streaming_deltas=True,
    async_execution=True,
    session_persistence=True,
    mcp_tools=True,
    code_execution=True,
    memory_management=True,
)

_DEFAULT_TIMEOUT = 1800.0
_SECRET_NAME = re.compile("(?i)KEY|TOKEN|SECRET|PASSWORD|HEADERS|(HTTPS?|ALL)_PROXY")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "TZ", "TMPDIR"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    *_PROXIES,
    *map(str.lower, _PROXIES),
)


class CliRuntime(Runtime):
    conversation: ClassVar[type[Conversation]]
    program: ClassVar[str] = ""
    package: ClassVar[str] = ""
    provider: ClassVar[str | None] = None
    """The provider whose models the CLI can use, or None for any provider."""
    variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that the CLI inherits, in addition to the basic ones."""
    settings: ClassVar[frozenset[str]] = frozenset({"timeout"})
    login_advice: ClassVar[str]
    stays_off: ClassVar[str]
    """The CLI's own tools that stay turned off because they cannot be gated."""

    def capabilities(self) -> RuntimeCapabilityMatrix:
        return replace(BRIDGED_FEATURES, multi_modal=True)

    def unavailable(self, metadata: Mapping[str, Any]) -> str | None:
        options = Options.read(metadata, self.program)
        if os.name != "posix":
            return "Agent CLIs need Linux or macOS. On Windows, use WSL."
        if not options.command:
            return "Name the agent's program in runtime.metadata.command."
        if options.executable():
            return None
        install = f" with `npm install -g {self.package}@{self.conversation.tested_version}`"
        return (
            f"The program {options.command[0]!r} was not found. "
            f"Install it{install if self.package else ''}, or give its path in runtime.metadata.command."
        )

    def check_model(self, model: ModelReference) -> None:
        if (
            self.provider
            and model.provider not in (self.provider, "unknown")
            and not is_whole_name(model.model_id or "")
        ):
            raise UserError(
                f"The runtime {self.id!r} serves {self.provider} models, not {model.model_id!r}. "
                "Name one of those, or name none and it uses its own default."
            )

    async def run_turn(self, context: PreparedTurnContext) -> Any:
        check_allow_model_requests()
        if problem := self.unavailable(context.runtime_metadata):
            raise RuntimeFailedError(f"The runtime {self.id!r} is unavailable. {problem}")
        options = Options.read(context.runtime_metadata, self.program)
        if ignored := sorted(context.model_ref.model_config.keys() - self.settings):
            message = f"The runtime {self.id!r} cannot take these settings: {', '.join(ignored)}."
            warnings.warn(message, UnsupportedSettingWarning, stacklevel=2)
        if options.builtin_tools:
            message = f"On the runtime {self.id!r}, these cannot be gated and stay off: {self.stays_off}."
            warnings.warn(message, TurnbuckleWarning, stacklevel=2)
        while (end := await self._launch(context, options)) is None:
            pass
        return end.output

    async def _launch(self, context: PreparedTurnContext, options: Options) -> End | None:
        """Run the CLI on the transcript until the turn ends, or until it must be started afresh."""
        offer = await context.host.prepare_step()
        timeout = context.model_ref.model_config.get("timeout", _DEFAULT_TIMEOUT)
        try:
            async with AsyncExitStack() as stack:
                scratch = Path(tempfile.mkdtemp(prefix="turnbuckle-")).resolve()
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                cli = self.conversation(self._plan(context, options, offer, scratch))
                stack.callback(cli.close)
                cli.process = await stack.enter_async_context(await self._start(cli, options))
                cli.begin()
                events = await stack.enter_async_context(aclosing(cli.events(timeout)))
                return await Driver(context.host, cli, events, offer, self.provider).run()
        except (Broken, Refused, Silent) as problem:
            error = self._explain(problem, cli, options, timeout)
        raise error  # outside the handler, since what the CLI said may hold a key

    def _plan(
        self, context: PreparedTurnContext, options: Options, offer: ModelRequestParameters, scratch: Path
    ) -> Launch:
        self.check_tools(offer.tools)  # a toolset or a hook may have made some since the turn began
        if offer.native_tools:
            raise UserError(
                f"The runtime {self.id!r} cannot offer a provider's own tool, such as "
                f"{type(offer.native_tools[0]).__name__}. Use a local one, or the native runtime."
            )
        instructions = offer.instructions or "You are a helpful assistant."
        if offer.output_mode == "native" and offer.output_object:
            schema = to_json(offer.output_object.json_schema).decode()
            instructions += f"\n\nAnswer with nothing but JSON that fits this schema:\n{schema}"
        elif not offer.allow_text_output and offer.output_tools:  # a CLI cannot be made to call a tool
            names = " or ".join(tool.name for tool in offer.output_tools)
            instructions += f"\n\nGive your final answer by calling {names}."
        (empty := scratch / "work").mkdir()
        model = context.model_ref.model_id
        inherited = {name: os.environ.get(name, "").strip() for name in (*_INHERITED, *self.variables)}
        return Launch(
            runtime=self.id,
            model=split_ref(model)[1] if model and self.provider and not is_whole_name(model) else model,
            instructions=instructions,
            tools={tool.name: tool for tool in offer.tools},
            messages=context.host.messages,
            settings=context.model_ref.model_config,
            builtin_tools=options.builtin_tools,
            builtin_prompt=options.builtin_prompt,
            workspace=options.cwd or str(Path.cwd() if options.builtin_tools else empty),
            scratch=scratch,
            env={name: value for name, value in inherited.items() if value} | dict(options.env),
        )

    async def _start(self, cli: Conversation, options: Options) -> Process:
        launch, invocation = cli.launch, await cli.prepare()
        command = [options.executable() or options.command[0], *options.command[1:], *invocation.args]
        cwd, env = invocation.cwd or launch.workspace, {**launch.env, **invocation.env}
        try:
            return Process(command, cwd, env, launch.scratch, options.max_line_bytes)
        except OSError as error:
            raise Broken(f"could not start {command[0]}: {error.strerror}. Reinstall it.") from None

    def _explain(self, problem: Exception, cli: Conversation, options: Options, timeout: float) -> Exception:
        env, model = cli.launch.env, f"{cli.model or 'The model'} on {self.id}"
        secrets = [value for name, value in env.items() if name in options.env or _SECRET_NAME.search(name)]
        if isinstance(problem, Silent):
            advice = "If it needs longer, raise the timeout in model_settings."
            return ModelTimeoutError(
                model, f"{model} said nothing for {timeout:g} s. {advice}", retryable=True
            )
        if isinstance(problem, Refused):
            failure = Failure(ModelAPIError, f"failed: {problem.detail}", retryable=False)
            if problem.status:
                failure = from_status(problem.status, {}, problem.detail.encode())
            if problem.status == 429:
                failure.detail += " (Wait, or raise max_retries in model_settings.)"
            return failure.public(model, secrets, self.login_advice)
        detail = str(problem)
        if isinstance(problem, Exited):
            noise = re.sub(r"\x1b\[[0-9;]*m", "", cli.process.noise.decode(errors="replace"))
            noise = without(secrets, noise)  # remove secrets before truncating, which could split one
            detail = (
                f"ended with status {cli.process.status} before the turn did. "
                f"Check it with `turnbuckle doctor`. It last said: {noise[-800:].strip() or 'nothing'}"
            )
        shown = Failure(ModelAPIError, detail).public(f"The runtime {self.id!r}", secrets, "")
        return RuntimeFailedError(shown.message)
