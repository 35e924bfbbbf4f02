"""The arguments that commands share, and how they resolve to stores, agents and files."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from turnbuckle._decoding import decode_text
from turnbuckle._folders import data_folder
from turnbuckle.cli._terminal import STDIN
from turnbuckle.exceptions import UserError
from turnbuckle.store import SQLiteStore, Store, open_store

if TYPE_CHECKING:
    from turnbuckle.agent import Agent

MAX_TEXT_BYTES = 16 * 2**20

AgentArgument = Annotated[
    str, Parameter(help="A YAML or JSON spec, `file.py:name` or `package.module:name`.")
]
SessionArgument = Annotated[str, Parameter(help="The session's id.")]
ModelOption = Annotated[str | None, Parameter(help="Use this model in place of the agent's.")]
RuntimeOption = Annotated[str | None, Parameter(help="Use this runtime in place of the agent's.")]
JsonOption = Annotated[bool, Parameter(help="Print JSON.")]
StoreOption = Annotated[
    str | None,
    Parameter(
        help="A SQLite file, a `postgresql://` URL or `memory`. "
        "By default the agent's own, else `TURNBUCKLE_STORE`, else a file in your data folder."
    ),
]
StoreOfOption = Annotated[str | None, Parameter(help="Use the store of this agent.")]


_quoted = lru_cache(64)(shlex.quote)  # A long inbox repeats a few words in thousands of commands.


@dataclass(frozen=True)
class Where:
    """A store, and the options that a later command needs to find it."""

    store: Store
    flags: Sequence[str] = ()

    @classmethod
    def choose(cls, given: str | None, agent: Agent[Any, Any] | None = None) -> Where:
        if given is None and agent and agent._store is not None:
            # Refer to the store through the agent, since a database URL may hold a password.
            by_agent = ["--agent", agent.source] if agent.source else []
            return cls(agent.store, _path_flags(agent.store) or by_agent)
        if given is None:
            return cls(open_store(os.environ.get("TURNBUCKLE_STORE") or data_folder() / "sessions.db"))
        store = open_store(given)
        return cls(store, _path_flags(store) or ["--store", given if _has_no_password(given) else "URL"])

    @classmethod
    def existing(cls, given: str | None, agent: str | None) -> Where:
        """Choose a store that must exist, so that a mistyped path does not look like an empty store."""
        where = cls.choose(given, load(agent) if agent and given is None else None)
        if given and isinstance(where.store, SQLiteStore) and not where.store.path.exists():
            raise UserError(f"There is no store at {where.store.path}. Check the path.")
        return where

    @property
    def name(self) -> str:
        """The store, in words that hold no password."""
        if isinstance(self.store, SQLiteStore):
            return str(self.store.path)
        return f"the store of {shlex.join(self.flags)}" if self.flags else f"a {type(self.store).__name__}"

    def command(self, *words: str) -> str:
        return " ".join(map(_quoted, ["turnbuckle", *words, *self.flags]))


def load(agent: str, model: str | None = None, runtime: str | None = None) -> Agent[Any, Any]:
    from turnbuckle.agent.spec import load_agent

    with redirect_stdout(sys.stderr):  # keep what the user's modules print out of the answer on stdout
        return load_agent(agent, model=model, runtime=runtime)


def read_text(file: str, limit: int = MAX_TEXT_BYTES) -> str:
    """The text in a file, or on standard input."""
    name = "standard input" if file == STDIN else file
    try:
        if file == STDIN:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with Path(file).expanduser().open("rb") as stream:
                data = stream.read(limit + 1)
        if len(data) > limit:
            raise UserError(f"It is longer than the limit of {limit >> 20} MB.")
        return decode_text(data)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from None
    except UserError as error:
        raise UserError(f"Cannot read {name}. {error}") from None


def _path_flags(store: Store) -> list[str]:
    return ["--store", str(store.path)] if isinstance(store, SQLiteStore) else []


def _has_no_password(url: str) -> bool:
    credentials = url.partition("//")[2].rpartition("@")[0]
    return ":" not in credentials and "password" not in url.lower()
