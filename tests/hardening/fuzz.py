"""Runs one target under atheris: `fuzz.py TARGET CORPUS [libFuzzer's options]`. See scripts/fuzz."""

import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["turnbuckle"]):
    from tests.hardening.seeds import bent
    from tests.hardening.targets import TARGETS, seeds_of

    name = sys.argv.pop(1)
    check, seeds = TARGETS[name][0], seeds_of(name)
    for number, seed in enumerate(seeds):
        check(seed)  # so that what loads lazily is instrumented too
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)


def mutate(data, max_size, seed):
    return bent(data, random.Random(seed))[:max_size] if seed % 2 else atheris.Mutate(data, max_size)


atheris.Setup(sys.argv, check, custom_mutator=mutate)
atheris.Fuzz()
