"""A store's user in another process, which takes one command a line and answers each with one."""

import asyncio
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from tests.store.samples import LATE, intent, said
from turnbuckle.audit import verify_store
from turnbuckle.exceptions import StoreError
from turnbuckle.store import _format_2, _index, open_store
from turnbuckle.turn.journal import GrantSpent, GrantUse


class Writer:
    def __init__(self, address, *prefix):
        command = [*prefix, sys.executable, "-m", "tests.store.writer", str(address)]
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, *command):
        self.process.stdin.write(json.dumps(command).encode() + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def __call__(self, *command):
        self.send(*command)
        return self.receive()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()


class Commands:
    def __init__(self, address):
        self.store = open_store(address)
        self.journals = {}

    async def ready(self):
        pass

    async def open(self, session_id):
        self.journals[session_id] = await self.store.open(session_id)

    async def say(self, session_id, text, times=1):
        await self.journals[session_id].append([said(text * times)])

    async def close(self, session_id):
        await self.journals.pop(session_id).close()

    async def late(self, session_id):
        await self.store.record_late(session_id, LATE)

    async def count(self, session_id):
        return [len(self.journals[session_id].state.messages), len(await self.store.entries(session_id))]

    async def count_listed(self):
        return [await self.store.count_waiting(), await self.store.count_receipts()]

    async def announce_and_count(self):
        print('"starting"', flush=True)
        return await self.count_listed()

    async def verify(self, key):
        return (await verify_store(self.store, key)).message

    async def die_while_migrating(self, after, when_told=False):
        whole, numbers = _index.whole, itertools.count()
        _format_2._BATCH = 2

        def index_or_die(*arguments):
            if next(numbers) == after:
                if when_told:
                    print('"half way"', flush=True)
                    input()
                os.kill(os.getpid(), signal.SIGKILL)
            return whole(*arguments)

        _index.whole = index_or_die
        await self.store.sessions()

    async def say_together(self, sizes):
        calls = [self.answer("say", session_id, "x", size) for session_id, size in sizes.items()]
        return await asyncio.gather(*calls)

    async def say_for_ever(self, session_id):
        for number in range(10**9):
            await self.journals[session_id].append([said(str(number)), intent(attempt=number)])
            print(number, flush=True)

    async def use_up(self, session_id, max_uses):
        for uses in range(max_uses + 1):
            try:
                await self.journals[session_id].append([intent()], [GrantUse("g", max_uses)])
            except GrantSpent:
                return uses
        return "never spent"

    async def limit_files(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    async def drop_root(self):
        if os.geteuid() == 0:
            os.setuid(65534)

    async def fork(self, held, own):
        """The child tries the parent's session, writes its own, and stays until the test lets it go."""
        if os.fork():
            return "parent"

        async def child():
            return [
                await self.answer("say", held, "child"),
                await self.answer("open", held),
                await self.answer("close", held),
                await self.answer("open", own),
                await self.answer("say", own, "child"),
                await self.answer("close", own),
            ]

        print(json.dumps(asyncio.new_event_loop().run_until_complete(child())), flush=True)
        signal.alarm(60)
        print(os.getpid(), flush=True)
        signal.pause()
        os._exit(0)

    async def answer(self, name, *arguments):
        try:
            result = await getattr(self, name)(*arguments)
        except StoreError as error:
            return f"{type(error).__name__}: {error}"
        return "ok" if result is None else result


if __name__ == "__main__":
    commands = Commands(sys.argv[1])
    for line in sys.stdin:
        os.write(1, json.dumps(asyncio.run(commands.answer(*json.loads(line)))).encode() + b"\n")
