"""Eight processes race on one budget while they are killed at random."""

import itertools
import multiprocessing
import random
import signal
from collections import Counter
from multiprocessing.connection import wait

import pytest

from tests.rules import racer
from tests.rules.racer import LIMIT, TENANTS
from turnbuckle.turn.journal import Intent, Outcome

PROCESSES = 8


def run_the_race(address, bank):
    """Returns each process's exit code. One that is killed is replaced by a new one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([racer.__name__, "turnbuckle.store._sqlite", "turnbuckle.store._postgres"])
    chance, seeds = random.Random(15), itertools.count()
    running, codes = {}, []

    def start(tenant):
        ours, theirs = context.Pipe(duplex=False)
        running[ours] = context.Process(target=racer.race, args=(address, bank, next(seeds), tenant, theirs))
        running[ours].start()
        theirs.close()

    def end(pipe):
        process = running.pop(pipe)
        process.join()
        pipe.close()
        codes.append(process.exitcode)

    try:
        for _ in range(PROCESSES):
            start(0)
        while running:
            pipe = chance.choice(wait(running))
            try:
                tenant = pipe.recv()
            except EOFError:
                end(pipe)
                continue
            if chance.random() < 0.12:  # the sender is inside its tool, and any other may be anywhere
                victim = chance.choice([pipe, chance.choice(list(running))])
                running[victim].kill()
                end(victim)
                start(tenant)
    finally:
        for pipe in list(running):
            running[pipe].kill()
            end(pipe)
    return codes


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_a_budget_is_never_overspent(address, connect, tmp_path):
    codes = Counter(run_the_race(address, bank := tmp_path / "bank"))
    assert codes.keys() == {0, -signal.SIGKILL}
    assert codes[-signal.SIGKILL] >= PROCESSES

    paid, passed, cut_short = Counter(), Counter(), Counter()
    for tenant, amount in map(str.split, bank.read_text().splitlines()):
        paid[tenant] += int(amount)
    store = connect(address)
    for session in await store.sessions():
        entries = await store.entries(session.id)
        outcomes = [entry.status for entry in entries if isinstance(entry, Outcome)]
        for args in (entry.args for entry in entries if isinstance(entry, Intent) and outcomes != ["failed"]):
            (passed if outcomes else cut_short)[str(args["tenant"])] += args["amount"]
    totals = {account.tenant: total for account, total in (await store.accounts()).items()}

    assert len(totals) == TENANTS
    for tenant, total in totals.items():
        assert passed[tenant] <= paid[tenant] <= total <= LIMIT
        assert total == passed[tenant] + cut_short[tenant]
    assert cut_short.total() > 0
    assert LIMIT in totals.values()
