"""Client CPU for the same work: Turnbuckle, a hand-written loop and, with --peers, five other libraries.

Prints Markdown tables. Linux only, since it reads /proc. Run it through scripts/benchmark.
"""

import argparse
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from chart import draw
from harness import HERE, Driver, Workload, mock_api, ratio, show, table

from tests.store.postgres import PostgresServer

FLOOR, OURS = Driver("floor", "floor"), Driver("Turnbuckle")
SQLITE = Driver("On SQLite", options={"store": "store.db"})
PEER_HOME = HERE.parent / ".tools" / "peers"
PEERS = [
    Driver(name, f"with_{name.replace('-', '_')}", str(PEER_HOME / name / "bin" / "python"))
    for name in ("agno", "praisonaiagents", "pydantic-ai-slim", "openai-agents", "langchain")
]

COLD = Workload("Process start to first finished tool turn (wall)", cold=True, peer_samples=7)
WARM = Workload("Warm turn with one tool call", turns=100, samples=25)
HUNDRED = Workload("100 steps, 1 kB results", steps=100, result_bytes=1000)
BURST = Workload("Per delta, 5,000 in a burst", steps=0, deltas=5000, per_delta=True)
STEPS = Workload("400 steps", steps=400, result_bytes=1000, samples=9, peer_samples=1)
MANY = Workload(
    "500 concurrent 3-step runs, 100 ms model delay", steps=2, concurrent=500, delay=0.1, samples=5
)
WORKLOADS = [
    COLD,
    WARM,
    HUNDRED,
    STEPS,
    BURST,
    Workload(
        "Per delta, 1,000 paced 1 ms apart", steps=0, deltas=1000, per_delta=True, pace=0.001, samples=3
    ),
    MANY,
]


def main_table(mock, options):
    peers, results = PEERS if options.peers else [], {}

    def row(workload):
        found = results[workload.name] = mock.measure(workload, [FLOOR, OURS, SQLITE, *peers])
        seconds = {name: figures["seconds"] for name, figures in found.items()}
        best = min((peer.name for peer in peers if peer.name in found), key=seconds.get, default=None)

        def cell(name):
            return show(seconds[name]) + (
                f", {found[name]['peak']:.0f} MB" if workload.concurrent > 1 else ""
            )

        ours = found[OURS.name]
        against = [f"{cell(best)} ({best})", f"{ratio(found[best], ours):.1f}"] if best else ["", ""]
        return [
            workload.name,
            cell("floor"),
            cell(OURS.name),
            f"{ratio(ours, found['floor']):.2f}",
            *against,
            cell(SQLITE.name),
            f"{ratio(found[SQLITE.name], ours):.1f}",
        ]

    header = ["Workload", "Floor", "Turnbuckle", "Times the floor", "Best peer", "Times ahead", "On SQLite"]
    table([*header, "Times memory"], (row(each) for each in WORKLOADS if options.only in each.name))
    if options.chart:
        options.chart.write_text(draw(results, OURS.name, leave_out=SQLITE.name))


def over_https(mock, options):
    def row(workload):
        found = replace(mock, https=True).measure(workload, [FLOOR, OURS, SQLITE])
        floor, ours, stored = (figures["seconds"] for figures in found.values())
        return [workload.name, show(floor), show(ours), f"{ours / floor:.2f}", show(stored)]

    header = ["Over HTTPS", "Floor", "Turnbuckle", "Times the floor", "On SQLite"]
    table(header, map(row, (COLD, WARM, HUNDRED, BURST, MANY)))


def durable_modes(mock, options):
    """Each library with a store of its own, on the same kind of database. Each run names a new session."""
    agno, _, pydantic_ai, _, langchain = PEERS

    def on(store, driver, name):
        return replace(driver, name=name, options={"store": store, "named": True})

    with PostgresServer(fsync=True) as server:
        groups = {
            "SQLite": [
                on("store.db", OURS, "Turnbuckle"),
                on("store.db", langchain, "LangGraph"),
                on("store.db", agno, "agno"),
                on("store.db", pydantic_ai, "PydanticAI on DBOS"),
            ],
            "PostgreSQL": [
                on(server.new_database(), OURS, "Turnbuckle"),
                on(server.new_database(), langchain, "LangGraph"),
                on(server.new_database(), agno, "agno"),
                on(server.new_database(), pydantic_ai, "PydanticAI on DBOS"),
            ],
        }

        def rows(database, drivers):
            workloads = replace(WARM, turns=30, samples=9), replace(HUNDRED, samples=9)
            columns = [mock.measure(each, drivers if options.peers else drivers[:1]) for each in workloads]
            return ([database, name, *(beside_ours(found, name) for found in columns)] for name in columns[0])

        header = ["Database", "Library (times Turnbuckle)", "Warm turn", "100 steps"]
        table(header, (row for group in groups.items() for row in rows(*group)))


def beside_ours(found, name):
    if name not in found:
        return ""
    seconds = found[name]["seconds"]
    return f"{show(seconds)} ({seconds / found[OURS.name]['seconds']:.2f})"


def variants(mock, options):
    formats = [
        Driver("OpenAI Responses", options={"model": "openai-responses:gpt-4o-mini"}),
        Driver("Anthropic Messages", options={"model": "anthropic:claude-haiku-4-5"}),
        Driver("Gemini", options={"model": "google:gemini-2.5-flash"}),
    ]
    drivers = [
        OURS,
        Driver("Ten pass-through hooks", options={"hooks": True}),
        Driver("`run_sync`", options={"sync": True}),
        Driver("A sync tool", options={"sync_tools": True}),
        *formats,
        Driver("1,000 tools", options={"more_tools": 995}),
    ]
    columns = {
        "Warm turn": mock.measure(replace(WARM, samples=41), drivers),
        "100 steps": mock.measure(HUNDRED, drivers),
        "Per delta, in a burst": mock.measure(BURST, [OURS, *formats]),
    }

    rows = ([each.name, *(beside_ours(found, each.name) for found in columns.values())] for each in drivers)
    table(["Variant (times the default)", *columns], rows)


def set_up_costs(mock, options):
    found = mock.measure(
        Workload("build", builds=2000, peer_samples=15), [OURS, *(PEERS[:1] if options.peers else [])]
    )
    rows = [
        [f"Building an agent from tools already seen: {name}", show(f["seconds"])]
        for name, f in found.items()
    ]

    def wall():
        began = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("turnbuckle"), "--help"], check=True, capture_output=True
        )
        return time.perf_counter() - began

    table(
        ["Set-up", "Time"],
        [*rows, ["`turnbuckle --help` (wall)", show(statistics.median(wall() for _ in range(15)))]],
    )


def scale(mock, options):
    result = Workload("1 MB tool result", result_bytes=10**6, samples=3)
    argument = Workload("100 kB argument in 16-byte deltas", argument_bytes=10**5, deltas=1, samples=3)
    pairs = [
        (STEPS, replace(STEPS, name="4,000 steps", steps=4000, samples=1)),
        (result, replace(result, name="10 MB tool result", result_bytes=10**7)),
        (argument, replace(argument, name="1 MB argument in 16-byte deltas", argument_bytes=10**6)),
    ]

    def row(small, large):
        one, ten = (mock.measure(workload, [OURS])[OURS.name] for workload in (small, large))
        stored = [mock.measure(workload, [SQLITE])[SQLITE.name] for workload in (small, large)]

        def cell(found):
            return f"{show(found['seconds'])}, {found['peak']:.0f} MB"

        return [
            f"{small.name}: {cell(one)}",
            f"{large.name}: {cell(ten)}",
            *(f"{ten[key] / one[key]:.1f}" for key in ("seconds", "sent")),
            ", then ".join(map(cell, stored)),
            f"{stored[1]['seconds'] / stored[0]['seconds']:.1f}",
        ]

    header = ["Size", "Ten times that", "Times the CPU", "Times the bytes sent", "On SQLite", "Times"]
    table(header, (row(*pair) for pair in pairs))


def concurrency(mock, options):
    """The two sizes take turns, as the drivers do, since the machine drifts while one size is measured."""
    rarely = Driver(
        "On SQLite, with `gc.set_threshold(10_000)`", options={**SQLITE.options, "gc_threshold": 10_000}
    )
    drivers = [FLOOR, OURS, SQLITE, rarely]
    sizes = replace(MANY, samples=3), replace(MANY, concurrent=5000, samples=1)
    rounds = [[mock.measure(size, drivers) for size in sizes] for _ in range(3)]

    def row(name):
        cpu, peak = (
            [statistics.median(found[name][key] for found in size) for size in zip(*rounds, strict=True)]
            for key in ("seconds", "peak")
        )
        cells = (f"{show(seconds)}, {megabytes:.0f} MB" for seconds, megabytes in zip(cpu, peak, strict=True))
        return [name, *cells, f"{cpu[1] / cpu[0]:.1f}"]

    table(["Concurrent runs", "500", "5,000", "Times the CPU"], (row(driver.name) for driver in drivers))


def soak(mock, options):
    def rows(driver, turns, suffix):
        with mock.process(driver) as child:
            taken = [mock.sample(child, replace(WARM, turns=turns)) for _ in range(10)]
        return [
            [f"{number * turns:,}{suffix}", f"{used['memory']:.1f} MB", str(used["task"]), str(used["fd"])]
            for number, used in enumerate(taken, 1)
            if number in (1, 5, 10)
        ]

    header = ["Turns in one process", "Memory", "Threads", "Open files"]
    table(header, rows(OURS, 10_000, "") + rows(SQLITE, 1000, " on SQLite"))


def peer_versions():
    for peer in PEERS:
        folders = [str(folder) for folder in (PEER_HOME / peer.name).glob("lib/*/site-packages")]
        yield f"{peer.name} {next(iter(distributions(name=peer.name, path=folders))).version}"


SECTIONS = {
    "main": main_table,
    "https": over_https,
    "durable": durable_modes,
    "variants": variants,
    "set-up": set_up_costs,
    "scale": scale,
    "concurrency": concurrency,
    "soak": soak,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--section", action="append", choices=SECTIONS, help="default: all")
    parser.add_argument("--only", default="", help="of the main table, the workloads whose name holds this")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--chart", type=Path, help="write the main table as an SVG chart")
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}", *(peer_versions() if options.peers else ()), sep=", ")
    with mock_api() as mock:
        for section in options.section or SECTIONS:
            SECTIONS[section](mock, options)
