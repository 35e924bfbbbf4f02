"""What it costs to decide one call: under 100 rules, and under a policy of plain grants.

With the `src` folder of another version as its argument, it also times that version on the plain policies.
Each figure is the least CPU time of many short batches, which other work on the machine cannot lower.
"""

import json
import os
import subprocess
import sys
import time
import timeit

from harness import show, table

from turnbuckle import policy as rules
from turnbuckle.policy import Action, Grant, Policy, matrix_for

NATIVE = matrix_for("native")
ROUNDS = 5


def plain():
    def deciding(policy, effect, target):
        action = Action(tool_name="tool", effects=(effect,), targets=(target,))
        return lambda: policy.decide(action, NATIVE)

    policy = Policy(
        [Grant("pay"), Grant("refund", targets=["TEST-*"]), Grant("shell.execute", targets=["pytest *"])],
        deny=["network.*"],
    )
    return {
        "A plain grant": (deciding(policy, "pay", "A-17"), "allow"),
        "A grant with a pattern": (deciding(policy, "refund", "TEST-17"), "allow"),
        "A pattern that misses": (deciding(policy, "refund", "A-17"), "ask"),
        "A simple command": (deciding(policy, "shell.execute", "pytest -q"), "allow"),
    }


def with_rules():
    """A decision here is all that the gate asks of a policy: the verdict, the charges and the reviews."""

    def deciding(policy, effect, amount):
        ann = rules.Principal("ann", tenant="acme")
        args = {"amount": amount, "currency": "EUR", "to": "kim@customer.example"}
        action = Action(tool_name="tool", effects=(effect,), targets=("A-17",), args=args, principal=ann)

        def decide():
            policy.charges(action), policy.reviews_for(action)
            return policy.decide(action, NATIVE)

        return decide

    effects = [f"pay.kind{number}" for number in range(20)]
    spread = Policy(
        grants=[Grant(effect, when={"amount": {"min": 0, "max": 50}}) for effect in effects],
        deny=[rules.Deny(effect, when={"currency": {"not_in": ["EUR", "USD"]}}) for effect in effects],
        reviews=[
            *(rules.Review(effect, when={"amount": {"max": 1000}}, roles=["lead"]) for effect in effects),
            *(rules.Review(effect, approvers=2) for effect in effects),
        ],
        budgets=[
            rules.Budget(each, sum="amount", limit=5000, per="tenant", period="day") for each in effects
        ],
    )
    heaped = Policy([Grant("pay", when={"amount": {"max": most}}) for most in range(1, 101)])
    by_target = Policy([Grant("pay", targets=[f"A-{number}7*"]) for number in range(100, 0, -1)])
    denying = Policy(
        [Grant("pay")], [rules.Deny("pay", when={"amount": {"min": n}}) for n in range(100, 199)]
    )
    by_text = Policy(
        [Grant("pay")],
        [rules.Deny("pay", when={"currency": {"in": [f"C{number}"]}}) for number in range(50)]
        + [rules.Deny("pay", when={"currency": {"matches": f"*X{number}*"}}) for number in range(49)],
    )
    by_address = Policy(
        [Grant("pay")], [rules.Deny("pay", when={"to": {"matches": f"*@{n}.example"}}) for n in range(99)]
    )
    shell = Policy([Grant("shell.execute", targets=["pytest *", "tail *"])])
    numbers = iter(range(10**9))

    def pipeline():  # a new command each time, since parses are cached
        command = f"pytest -k 'a or (b{next(numbers)})' 2>&1 | tail -20"
        return shell.decide(Action(tool_name="tool", effects=("shell.execute",), targets=(command,)), NATIVE)

    return {
        "100 rules on 20 effects, and the call runs": (deciding(spread, effects[-1], 20), "allow"),
        "100 rules on 20 effects, and the call asks": (deciding(spread, effects[-1], 700), "ask"),
        "100 grants on one effect, and the last fits": (deciding(heaped, "pay", 100), "allow"),
        "100 grants on one effect, and none fits": (deciding(heaped, "pay", 700), "ask"),
        "100 target patterns on one effect": (deciding(by_target, "pay", 20), "allow"),
        "99 denials by amount, and a grant": (deciding(denying, "pay", 20), "allow"),
        "99 denials by text, and a grant": (deciding(by_text, "pay", 20), "allow"),
        "99 denials by mail address, and a grant": (deciding(by_address, "pay", 20), "allow"),
        "A pipeline of two commands, parsed": (pipeline, "allow"),
    }


def measure(cases):
    for name, (decide, verdict) in cases.items():
        assert decide().verdict == verdict, name
    return {
        name: min(timeit.repeat(decide, timer=time.process_time, number=100, repeat=40)) / 100
        for name, (decide, _) in cases.items()
    }


def measure_plain(source):
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    return json.loads(subprocess.check_output([sys.executable, __file__, "--plain"], env=environment))


def main(other=None):
    if other == "--plain":
        print(json.dumps(measure(plain())))
        return
    table(["Decision", "CPU"], ([name, show(seconds)] for name, seconds in measure(with_rules()).items()))
    versions = {"This version": None, **({"The other": other} if other else {})}
    rounds = [{title: measure_plain(source) for title, source in versions.items()} for _ in range(ROUNDS)]
    rows = (
        [name, *(show(min(each[title][name] for each in rounds)) for title in versions)] for name in plain()
    )
    table(["Decision", *versions], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
