from typing import get_args

from turnbuckle.turn import journal
from turnbuckle.turn.session import SessionState


def test_no_kind_of_entry_is_ignored_by_mistake():
    """A late outcome is a note for people, and changes no call."""
    assert set(get_args(journal.Entry)) - SessionState._APPLIERS.keys() == {journal.LateOutcome}
