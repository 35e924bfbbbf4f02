"""A short, seeded run of each fuzz target. scripts/fuzz runs them for longer, guided by coverage."""

import random

import pytest

from tests.hardening.seeds import CLIS, bent
from tests.hardening.targets import TARGETS, seeds_of
from turnbuckle.exceptions import UserError
from turnbuckle.policy import from_json_lines

ROUNDS = 150


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_any_input_gives_a_result_or_a_typed_error(name):
    check, seeds, rng = TARGETS[name][0], seeds_of(name), random.Random(name)
    for _ in range(ROUNDS):
        data = bent(rng.choice(seeds), rng)
        if rng.random() < 0.3:
            cut = rng.randrange(len(data) + 1)
            data = data[:cut] + rng.randbytes(rng.randrange(4)) + data[cut + rng.randrange(9) :]
        check(data)


def test_a_receipt_too_deep_to_hash_is_refused():
    (export,) = seeds_of("receipts")
    deep = export.replace(b'"args":{', b'"args":{"\\ud83d":' + b"[" * 600 + b"]" * 600 + b",")
    with pytest.raises(UserError, match="Line 1 .* nested more than 100 deep"):
        from_json_lines(deep)


@pytest.mark.parametrize("name", CLIS)
def test_the_seed_of_a_cli_is_a_whole_turn(name):
    assert [TARGETS[name][0](seed) for seed in seeds_of(name)] == ["Done."]
