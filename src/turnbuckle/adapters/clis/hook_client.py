"""The process that a CLI starts for each event. Users' settings name this file, so it must not move.

Every tool call waits for it twice. So it runs as a script, and takes `_socket` in place of `socket`, whose
own imports would double its time.

The CLIs run a call when its hook fails or times out, unless the exit status is 2. So every failure here
gives 2, and the hook gives up before its CLI would.
"""

import _socket
import os
import sys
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
        sys.stdout.buffer.write(_exchange(arguments))
        sys.stdout.flush()
    except BaseException as error:
        problem = "The gate did not reply in time." if isinstance(error, TimeoutError) else str(error)
        print(f"The Turnbuckle hook failed. {problem or type(error).__name__}", file=sys.stderr)
        return BLOCK
    return 0


def _exchange(arguments: list[str]) -> bytes:
    words = [part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    options = {word: words[index + 1] for index, word in enumerate(words[:-1])}  # the resident checks them
    event = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    if len(event) > MAX_EVENT_BYTES:
        raise OSError(f"The event is larger than the limit of {MAX_EVENT_BYTES >> 20} MB.")
    address = f"{_private_folder()}/{_fingerprint(arguments, options):08x}"
    connection = _dial(address) or _start_resident(address, arguments)
    try:
        connection.settimeout(float(options.get("--wait", DEFAULT_WAIT)) + SPARE_SECONDS)
        connection.sendall(len(event).to_bytes(4) + event)
        reply = b"".join(iter(lambda: connection.recv(2**16), b""))
    finally:
        connection.close()
    if reply[:1] != b"+":
        raise OSError(reply[1:].decode() or "Its resident process ended before it replied.")
    return reply[1:]


def _private_folder() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR") or "/tmp"  # TMPDIR may be too long for a socket's path
    folder = os.path.join(parent, f"turnbuckle-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(f"{folder} must be a folder that only you can use. Remove it, or set XDG_RUNTIME_DIR.")
    return folder


def _fingerprint(arguments: list[str], options: dict[str, str]) -> int:
    """Covers all that a resident reads as it starts, so that a change to any of it starts another."""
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


def _dial(address: str) -> _socket.socket | None:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.settimeout(START_SECONDS)
    try:
        connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def _start_resident(address: str, arguments: list[str]) -> _socket.socket:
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
        signal.alarm(0)
    if connection := _dial(address):
        return connection
    raise OSError(complaint.strip().removeprefix("error: ") or "Its resident process did not start.")


if __name__ == "__main__":
    status = main(sys.argv[1:])
    sys.stderr.flush()
    os._exit(status)  # there is nothing to tidy, and the call is waiting
