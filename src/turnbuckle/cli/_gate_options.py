"""The options by which `hook` and `gateway` find their gate."""

from __future__ import annotations

import getpass
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cyclopts import Parameter

from turnbuckle.adapters.clis.hook_client import DEFAULT_WAIT, MAX_WAIT
from turnbuckle.cli._options import Where, read_text
from turnbuckle.exceptions import UserError
from turnbuckle.gate import Gate
from turnbuckle.gate._guard import GuardedSession
from turnbuckle.gate._ledger import check_session_id
from turnbuckle.policy import Policy, Principal
from turnbuckle.store import SQLiteStore

TOKEN_VARIABLE = "TURNBUCKLE_TOKEN"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class GateOptions:
    policy: str | None = None
    """The policy file."""
    store: str | None = None
    """A SQLite file or a `postgresql://` URL. By default `TURNBUCKLE_STORE`, else one in your data folder."""
    server: str | None = None
    """The address of a `turnbuckle serve --policy`, in place of a policy and a store."""
    token_file: str | None = None
    """A file that holds your token for the server. By default the token is `TURNBUCKLE_TOKEN`."""
    wait: float = DEFAULT_WAIT
    """Seconds that a call waits for its answer before it is refused for now, 30 by default."""
    session: str | None = None
    """The session to record calls in. Approvals, doubts and untrusted text belong to a session."""

    def open(self, runtime: str) -> Callable[[str], GuardedSession]:
        """Check the options, and return a function that opens a session by its id."""
        if not 0 <= self.wait <= MAX_WAIT:
            raise UserError(f"--wait is from 0 to {MAX_WAIT:g} seconds, not {self.wait:g}.")
        if self.session is not None:
            check_session_id(self.session)
        if self.server:
            if self.policy or self.store:
                raise UserError("With --server, the policy and the store are the server's. Leave those out.")
            return Gate.connect(self.server, token=self._token(), name=runtime, runtime=runtime).session
        if not self.policy:
            raise UserError("Give --policy FILE, or --server URL.")
        policy, store = Policy.from_file(self.policy), Where.choose(self.store).store
        if not store.durable:
            raise UserError("Nobody could answer a call in a store in memory. Give --store a file.")
        gate = Gate(policy, store=store, name=runtime, runtime=runtime)
        return partial(gate.session, principal=Principal(getpass.getuser()))

    def _token(self) -> str:
        token = read_text(self.token_file) if self.token_file else os.environ.get(TOKEN_VARIABLE)
        if self.token_file and not token:
            raise UserError(f"{self.token_file} is empty. Put your token for the server in it.")
        if not token:
            raise UserError(
                f"--server needs a token with the scope run. Set {TOKEN_VARIABLE}, or give --token-file."
            )
        return token

    def words(self) -> list[str]:
        """Return the options as command-line arguments, with absolute paths."""
        store = Where.choose(self.store).store if self.store else None
        options = {
            "--policy": self.policy and str(Path(self.policy).expanduser().absolute()),
            "--store": str(store.path.absolute()) if isinstance(store, SQLiteStore) else self.store,
            "--server": self.server,
            "--token-file": self.token_file and str(Path(self.token_file).expanduser().absolute()),
            "--wait": f"{self.wait:g}",
            "--session": self.session,
        }
        return [word for name, value in options.items() if value for word in (name, value)]


NO_OPTIONS = GateOptions()
