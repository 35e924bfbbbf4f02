"""The process that a CLI starts for each event. It imports little, since every tool call waits for it twice.

The CLIs run a call when its hook fails or times out, unless the exit status is 2. So every failure here
gives 2, and the hook gives up before its CLI would.
"""

import os
import signal
import socket
import sys
from hashlib import blake2b

BLOCK = 2
DEFAULT_WAIT = 30.0
MAX_WAIT = 3600.0
SPARE_SECONDS = 25
"""How long the hook may take beyond `--wait`."""
MAX_EVENT_BYTES = 64 * 2**20

_VARIABLES = ("TURNBUCKLE_", "PG", "HOME", "XDG_DATA_HOME", "SSL_CERT_", "LOGNAME", "USER")


def main(arguments: list[str]) -> int:
    """Handle the event on standard input. `arguments` are those after `turnbuckle hook`."""
    try:
        sys.stdout.buffer.write(_exchange(arguments))
        sys.stdout.flush()
    except BaseException as error:
        print(f"The Turnbuckle hook failed. {str(error) or type(error).__name__}", file=sys.stderr)
        return BLOCK
    finally:
        signal.alarm(0)
    return 0


def _exchange(arguments: list[str]) -> bytes:
    words = [part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    options = dict(zip(words, words[1:], strict=False))  # noqa: RUF007 - the resident checks them properly
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(int(float(options.get("--wait", DEFAULT_WAIT))) + SPARE_SECONDS)
    event = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    if len(event) > MAX_EVENT_BYTES:
        raise OSError(f"The event is larger than the limit of {MAX_EVENT_BYTES >> 20} MB.")
    with _connect(f"{_private_folder()}/{_fingerprint(arguments, options)}", arguments) as connection:
        connection.sendall(len(event).to_bytes(4) + event)
        reply = connection.makefile("rb").read()
    if reply[:1] != b"+":
        raise OSError(reply[1:].decode() or "Its resident process ended before it replied.")
    return reply[1:]


def _give_up(*_: object) -> None:
    raise TimeoutError("The gate did not reply in time.")


def _private_folder() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("TMPDIR") or "/tmp"
    folder = os.path.join(parent, f"turnbuckle-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(f"{folder} must be a folder that only you can use. Remove it.")
    return folder


def _fingerprint(arguments: list[str], options: dict[str, str]) -> str:
    """Names all that a resident reads as it starts, so that a change to any of it starts another."""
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
    return blake2b(facts.encode() + files, digest_size=12).hexdigest()


def _connect(address: str, arguments: list[str]) -> socket.socket:
    if connection := _dial(address):
        return connection
    import fcntl
    import subprocess

    lock = os.open(os.path.dirname(address), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # calls come in parallel, and one resident serves them all
        if connection := _dial(address):
            return connection
        # Without -P, a file in the agent's workspace could stand in for any module.
        command = [sys.executable, "-P", "-m", "turnbuckle", "hook", "resident", address, *arguments]
        quiet = subprocess.DEVNULL
        resident = subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, start_new_session=True
        )
        assert resident.stderr
        complaint = resident.stderr.read().decode(errors="replace")  # it closes this once it listens
    finally:
        os.close(lock)
    if connection := _dial(address):
        return connection
    raise OSError(complaint.strip().removeprefix("error: ") or "Its resident process did not start.")


def _dial(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection
