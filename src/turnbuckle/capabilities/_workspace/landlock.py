"""A program, not a module: it confines itself with Landlock and seccomp, and then becomes the command.

Usage: landlock.py '{"read": [...], "write": [...], "network": false}' COMMAND...

Landlock covers files. It does not cover every kind of socket, nor leaving the process group, so a seccomp
filter refuses those. Any failure ends this program before the command starts.
"""

import ctypes
import json
import os
import signal
import stat
import struct
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_DEVICES, TRUNCATE = 1 << 6 | 1 << 11, 1 << 14
EVERY_ACCESS = (1 << 15) - 1  # as of ABI 3
SCOPE_SOCKETS_AND_SIGNALS = 3  # from ABI 6
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38

# The audit id, socket, socketpair, and then: setpgid, setsid, add_key, request_key, keyctl, io_uring_setup.
SYSCALLS = {
    "x86_64": (0xC000003E, 41, 53, (109, 112, 248, 249, 250, 425)),
    "aarch64": (0xC00000B7, 198, 199, (154, 157, 217, 218, 219, 425)),
}
LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
ALLOW, REFUSE = (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50001)
AF_INET, AF_INET6 = 2, 10

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: int | bytes | None) -> int:
    result: int = getattr(libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        sys.exit(f"Landlock cannot be set up: {os.strerror(ctypes.get_errno())}.")
    return result


def confine_files(read: list[str], write: list[str]) -> None:
    abi = call("syscall", CREATE_RULESET, None, 0, 1)
    if abi < 3:
        sys.exit("Landlock cannot stop a file being emptied before Linux 6.2.")
    handled = struct.pack("QQQ", EVERY_ACCESS, 0, SCOPE_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for paths, access in ((read, EXECUTE | READ_FILE | READ_DIR), (write, EVERY_ACCESS & ~MAKE_DEVICES)):
        for path in paths:
            place = os.open(path, os.O_PATH)
            fitting = (
                -1 if stat.S_ISDIR(os.fstat(place).st_mode) else EXECUTE | READ_FILE | WRITE_FILE | TRUNCATE
            )
            call("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", access & fitting, place), 0)
    call("syscall", RESTRICT_SELF, ruleset, 0)


def filter_syscalls(network: bool) -> None:
    if (machine := os.uname().machine) not in SYSCALLS or sys.maxsize < 2**32:
        sys.exit(f"There is no seccomp filter for {machine}.")
    architecture, socket, socketpair, refused = SYSCALLS[machine]
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), REFUSE]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, 0x40000000), REFUSE]  # the x32 calls
    for number in refused:
        program += [(IF_EQUAL, 0, 1, number), REFUSE]
    # A pair of datagram sockets can also send to a named one, so only connected kinds are allowed.
    program += [(IF_EQUAL, 0, 5, socketpair), (LOAD, 0, 0, 24), (AND, 0, 0, 0xB), (IF_EQUAL, 1, 0, 1)]
    program += [REFUSE, ALLOW, (IF_EQUAL, 1, 0, socket), ALLOW, (LOAD, 0, 0, 16)]
    for family in (AF_INET, AF_INET6) if network else ():
        program += [(IF_EQUAL, 0, 1, family), ALLOW]
    program.append(REFUSE)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    call("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def main() -> None:
    terms = json.loads(sys.argv[1])
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    confine_files(terms["read"], terms["write"])
    call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # the superuser keeps no capability
    filter_syscalls(terms["network"])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
