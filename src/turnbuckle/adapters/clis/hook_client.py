"""The process that a CLI starts for each event. Users' settings name this file, so it must not move.

Every tool call waits for it twice. So it runs as a script, and talks through named pipes, because
importing `socket` would double its time.

The CLIs run a call when its hook fails or times out, unless the exit status is 2. So every failure here
gives 2, and the hook gives up before its CLI would. A refusal gives 2 as well, because a CLI cannot parse
the printed reply if the user's shell prints anything as it starts.
"""

import os
import sys
from select import select
from zlib import crc32

BLOCK = 2
DEFAULT_WAIT = 30.0
MAX_WAIT = 3600.0
START_SECONDS = 15
SPARE_SECONDS = 12
"""How long a reply may take beyond `--wait`. By default the three add up to less than any CLI's timeout."""
MAX_EVENT_BYTES = 64 * 2**20

_VARIABLES = ("TURNBUCKLE_", "PG", "PYTHON", "HOME", "XDG_DATA_HOME", "SSL_CERT_", "LOGNAME", "USER")


def main(arguments: list[str]) -> int:
    """Handle the event on standard input. `arguments` are those after `turnbuckle hook`."""
    try:
        output, objection = _exchange(arguments)
    except BaseException as error:
        problem = "The gate did not reply in time." if isinstance(error, TimeoutError) else str(error)
        output, objection = "", f"The Turnbuckle hook failed. {problem or type(error).__name__}"
    if not objection:
        return 0
    # Gemini CLI ignores standard error if the shell printed anything, so the output is never left empty.
    for stream, text in ((sys.stdout, output or objection), (sys.stderr, objection)):
        stream.buffer.write(f"{text}\n".encode(errors="replace"))
        stream.flush()
    return BLOCK


def _exchange(arguments: list[str]) -> tuple[str, str]:
    words = [part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    options = {word: words[index + 1] for index, word in enumerate(words[:-1])}  # the resident checks them
    event = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    if len(event) > MAX_EVENT_BYTES:
        raise OSError(f"The event is larger than the limit of {MAX_EVENT_BYTES >> 20} MB.")
    address = f"{_private_folder()}/{_fingerprint(arguments, options):08x}"
    request_pipe = _open_request_pipe(address) or _start_resident(address, arguments)
    try:
        return _ask(request_pipe, address, event, float(options.get("--wait", DEFAULT_WAIT)) + SPARE_SECONDS)
    finally:
        os.close(request_pipe)


def _ask(request_pipe: int, address: str, event: bytes, seconds: float) -> tuple[str, str]:
    """Send the event, and return the resident's output and objection. `Resident` has the protocol."""
    request = os.urandom(8).hex()
    event_file, reply_pipe = f"{address}.{request}.event", f"{address}.{request}.reply"
    with open(event_file, "xb") as file:
        file.write(event)
    os.mkfifo(reply_pipe)
    with open(reply_pipe, "r+b", buffering=0) as pipe:  # to open it only for reading would wait for a writer
        os.write(request_pipe, f"{request}\n".encode())
        reply = b""
        while reply.count(b"\0") < 2:
            # The writing end of a pipe counts as readable once its reader has gone.
            ready = select([pipe.fileno(), request_pipe], [], [], seconds)[0]
            if pipe.fileno() not in ready:
                raise OSError("Its resident process ended before it replied.") if ready else TimeoutError
            reply += pipe.read(2**16)
    output, objection, _ = reply.decode().split("\0")
    return output, objection


def _private_folder() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("TMPDIR") or "/tmp"
    folder = os.path.join(parent, f"turnbuckle-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(f"{folder} must be a folder that only you can use. Remove it, or set XDG_RUNTIME_DIR.")
    return folder


def _fingerprint(arguments: list[str], options: dict[str, str]) -> int:
    """Hash everything that a resident reads at start-up, so that any change starts a new resident."""
    paths = [options[name] for name in ("--policy", "--token-file", "--store") if name in options]
    files = b""
    for name in sorted(options.keys() & {"--policy", "--token-file"}):
        with open(os.path.expanduser(options[name]), "rb") as file:
            files += file.read(MAX_EVENT_BYTES)
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_VARIABLES) or b"${" + os.fsencode(name) in files
    )
    folder = any(path[:1] != "/" and "://" not in path for path in paths) and os.getcwd()
    facts = ascii([sys.executable, os.stat(__file__).st_mtime_ns, arguments, variables, folder])
    return crc32(facts.encode() + files)


def _open_request_pipe(address: str) -> int | None:
    """Open the pipe on which a running resident takes requests, or return None if there is none."""
    try:
        return os.open(address, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def _start_resident(address: str, arguments: list[str]) -> int:
    import fcntl
    import signal
    import subprocess

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(START_SECONDS)
    lock = os.open(os.path.dirname(address), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # calls come in parallel, and one resident serves them all
        if request_pipe := _open_request_pipe(address):
            return request_pipe
        # Without -P, a file in the agent's workspace could stand in for any module.
        command = [sys.executable, "-P", "-m", "turnbuckle", "hook", "resident", address, *arguments]
        quiet = subprocess.DEVNULL
        resident = subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, start_new_session=True
        )
        assert resident.stderr
        # The resident closes stderr once it is listening.
        complaint = resident.stderr.read().decode(errors="replace")
    finally:
        os.close(lock)
        signal.alarm(0)
    if request_pipe := _open_request_pipe(address):
        return request_pipe
    raise OSError(complaint.strip().removeprefix("error: ") or "Its resident process did not start.")


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # there is nothing to tidy, and the call is waiting
