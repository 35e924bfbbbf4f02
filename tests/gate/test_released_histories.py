"""Ordinary turns write the journals and receipts that the first release wrote."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.gate import histories

pytestmark = pytest.mark.slow

ADDED = {"turn_started": {"keyed"}, "intent": {"sent"}}
"""The fields that these entries have gained, and that an ordinary turn sets."""


def run(script, *arguments, given=None):
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def comparable(printed):
    """The journals with times and random ids masked. Hashes depend on both, but digests are kept."""
    printed = re.sub(r'"\d{4}-\d\d-\d\dT[^"]+"', '"time"', printed)
    printed = re.sub(r'"(hash|previous_hash|previous)": "\w+"', r'"\1": "hash"', printed)
    return json.loads(re.sub(r"\b(ask|turn|handoff)(_[0-9a-f]{16})+", r"\1", printed))


@pytest.fixture(scope="module")
def released(released_source):
    return shutil.copy(histories.__file__, released_source)


@pytest.fixture(scope="module")
def printed(released):
    return run(released), run(histories.__file__)


def test_the_journals_are_unchanged_but_for_added_fields(printed):
    before, now = map(comparable, printed)
    for sessions in now.values():
        for entry in (entry for entries in sessions for entry in entries):
            for field in ADDED.get(entry["entry"], ()):
                entry.pop(field, None)
    (crashed,) = now["crashed and denied"]
    (receipt,) = (entry["receipt"] for entry in crashed if "receipt" in entry)
    (question,) = (question for entry in crashed for question in entry.get("questions", ()))
    assert question.pop("repeats")["targets"] == ["crashes"]
    assert receipt.pop("in_doubt")
    assert now == before


def test_the_released_receipts_hash_as_they_did(printed):
    assert json.loads(run(histories.__file__, "check", given=printed[0])) == [True] * 10


def test_the_release_verifies_todays_receipts_unless_they_have_a_new_field(released, printed):
    today = json.loads(printed[1])
    del today["crashed and denied"]
    assert json.loads(run(released, "check", given=json.dumps(today))) == [True] * 9
