"""The engine's process: fetches one model, serves it on loopback, and ends when its stdin closes.

Its first line of input is a JSON object of `serve`'s arguments. Its only output is one JSON line, with `url`
or `error`.
"""

import json
import os
import sys
import tempfile
import threading
from typing import Any

from turnbuckle.exceptions import UserError
from turnbuckle.llm.local._weights import DEFAULT, default_template, locate


def serve(name: str, key: str, threads: int, context: int) -> Any:
    path = locate(name)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UserError(f"{path} is not a GGUF file.")

    # OpenMP threads spin while they wait for each other, which on a busy machine starves the one they await.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx = context
    params.cache_ram_mib = 1024
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [key]
    params.cors_origins = ""
    params.cors_credentials = params.ui = params.endpoint_slots = False
    params.offline = True
    params.verbosity = 1  # errors alone
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    if name == DEFAULT:
        params.chat_template = default_template()
        params.sampling.temp = 0.0
        params.n_predict = 1024  # a small model can repeat itself until the context is full

    with tempfile.TemporaryFile() as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        try:
            return xllamacpp.Server(params)
        except RuntimeError:
            log.seek(0)
            raise UserError(f"llama.cpp could not load {path}: {_first_line(log.read())}") from None


def _first_line(log: bytes) -> str:
    return log.decode(errors="replace").strip().partition("\n")[0]


def _leave_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    options = json.loads(sys.stdin.readline())
    threading.Thread(target=_leave_with_parent).start()
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        server = serve(**options)
        outcome = {"url": server.listening_address}
    except UserError as error:
        outcome = {"error": str(error)}
    except Exception as error:  # the network, the hub or the disk: the parent raises it
        outcome = {"error": f"Could not get the model {options['name']}: {error}"}
    print(json.dumps(outcome), file=report, flush=True)
    threading.Event().wait()  # `server` stops if it is collected


if __name__ == "__main__":
    main()
