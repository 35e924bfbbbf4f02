"""The model for one step, where capabilities choose it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnbuckle._threads import call_off_loop
from turnbuckle.exceptions import UserError
from turnbuckle.models import Model

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn


class ModelChooser:
    """Asks the active capabilities in order, and shows each the choice so far. A name is resolved once."""

    def __init__(self, base: Model | None) -> None:
        self._base = base
        self._by_name: dict[str, Model] = {}

    async def choose(self, turn: Turn) -> Model | None:
        model = self._base
        for source in turn.active.models:
            if isinstance(source, Model | str):
                choice = source
            else:
                choice = await call_off_loop(source, replace(turn.ctx, model=model))
            if not (choice and isinstance(choice, Model | str)):
                raise UserError(f"A model selector returned {choice!r:.80}, not a model or its name.")
            model = self._named(choice, turn) if isinstance(choice, str) else choice
        return model

    def _named(self, name: str, turn: Turn) -> Model:
        if name not in self._by_name:
            context = turn.context
            context = dataclasses.replace(context, model_ref=replace(context.model_ref, model_id=name))
            self._by_name[name] = turn.setup.resolve_model(context, turn.session.named)
        return self._by_name[name]
