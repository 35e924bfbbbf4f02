import hashlib
import hmac
import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnbuckle.exceptions import UserError
from turnbuckle.policy import Receipt, from_json_lines, seal, to_json_lines, verify

KEY = b"dummy"
DRAFT = Receipt(
    session_id="s",
    turn_id="t",
    tool_call_id="c",
    tool_name="refund",
    status="passed",
    runtime="native",
    created_at=datetime(2030, 1, 2, 3, tzinfo=timezone(timedelta(hours=2))),
    args={"order": "A-17", "amount": 50},
)


def chain(key=None, **fields):
    receipts = []
    for _ in range(4):
        receipts.append(seal(replace(DRAFT, **fields), receipts[-1] if receipts else None, key))
    return receipts


def finding(receipts, key=None, **options):
    result = verify(receipts, key, **options)
    assert not result
    assert f"Receipt {result.sequence} of session {result.session_id!r}" in result.message
    return result.problem, result.sequence


@pytest.mark.parametrize("key", [None, KEY])
def test_the_hash_can_be_checked_from_an_export_without_this_library(key):
    line = json.loads(to_json_lines(chain(key, reason="é")).splitlines()[1])
    claimed = line.pop("hash")
    data = json.dumps(line, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    assert claimed == (hmac.new(key, data, "sha256") if key else hashlib.sha256(data)).hexdigest()
    assert line["created_at"] == "2030-01-02T01:00:00Z"


def test_sealing_redacts():
    draft = replace(
        DRAFT, args={"token": "hush"}, targets=("https://me:hush@a.test",), reason="password=hush"
    )
    assert "hush" not in to_json_lines([seal(draft, None, None)])


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary() | st.dates(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=8,
)


@given(VALUES, TEXT)
def test_any_receipt_survives_a_store_and_an_export(value, text):
    sealed = seal(replace(DRAFT, args={"z": value, "a": 1}, targets=(text,), reason=text), None, KEY)
    stored = msgspec.json.decode(msgspec.json.encode(sealed), type=Receipt)
    assert from_json_lines(to_json_lines([stored])) == [sealed]
    assert verify(from_json_lines(to_json_lines([stored])), KEY)


def test_a_name_that_is_not_unicode_still_gets_a_receipt():
    assert verify(from_json_lines(to_json_lines(chain(tool_name="a\ud800"))))


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("field", sorted({*Receipt.__struct_fields__} - {"keyed"}))
def test_every_field_is_covered(field, key):
    receipts = chain(key)
    old = getattr(receipts[1], field)
    new = {tuple: ("x",), dict: {"amount": 5000}, bool: True, int: 9, datetime: datetime.now()}
    receipts[1] = replace(receipts[1], **{field: new.get(type(old), "é")})
    assert finding(receipts, key)[0] == "altered"
    assert verify(receipts, key).count == 1


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("123", ("removed", 1)),
        ("013", ("removed", 3)),
        ("0213", ("reordered", 2)),
        ("01123", ("reordered", 2)),
    ],
)
def test_removed_and_reordered(order, expected):
    assert finding([chain()[int(index)] for index in order]) == expected


def test_an_entry_rewritten_with_a_fresh_hash():
    receipts = chain()
    receipts[1] = seal(replace(DRAFT, status="denied"), receipts[0], None)
    assert finding(receipts) == ("altered", 2)


def test_keys():
    assert verify(chain(KEY), KEY.decode())
    assert finding(chain(KEY)) == ("needs-key", 1)
    assert finding(chain(KEY), "other") == ("altered", 1)
    assert finding(chain(), KEY) == ("unkeyed", 1)
    with pytest.raises(UserError, match="not empty"):
        verify(chain(), "")


def test_interleaved_sessions_and_heads():
    mixed = [receipt for pair in zip(chain(), chain(session_id="u"), strict=True) for receipt in pair]
    result = verify(iter(mixed))
    assert (result.ok, result.count, result.message) == (True, 8, "Verified 8 receipts in 2 sessions.")
    assert verify(mixed, heads=verify(mixed[:3]).heads)
    assert verify(mixed[:-1])
    assert finding(mixed[:-1], heads=result.heads) == ("removed", 4)
    assert finding(chain(), heads=result.heads) == ("removed", 1)
    assert verify(mixed[:3] + mixed[4:]).session_id == "u"


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le"])
def test_an_export_as_people_save_it(encoding):
    receipts = chain(reason="\u2028\x9b")
    assert to_json_lines(receipts).isascii()
    text = "\ufeff" + to_json_lines(receipts).replace("\n", " \r\n\r\n")
    assert from_json_lines(text.encode(encoding) if encoding else text) == receipts


def test_an_unknown_field_is_an_alteration_that_exporting_again_does_not_launder():
    receipts = from_json_lines(to_json_lines(chain()).replace('"sequence":3', '"sequence":3,"by":"ops"'))
    assert finding(receipts) == finding(from_json_lines(to_json_lines(receipts))) == ("altered", 3)


@pytest.mark.parametrize("new", ['"sequence":', '"sequence":"3"', '"status":"denied","sequence":3'])
def test_a_line_that_is_not_a_receipt_is_named(new):
    with pytest.raises(UserError, match="Line 3 is not a receipt"):
        from_json_lines(to_json_lines(chain()).replace('"sequence":3', new))
