"""A script that a CLI starts as its MCP server. It copies its input and output to the host's bridge."""

import os
import socket
import sys
import threading


def _relay(port: int, secret: str) -> None:
    host = socket.create_connection(("127.0.0.1", port))
    host.sendall(secret.encode())

    def forward() -> None:
        while data := os.read(0, 1 << 16):
            host.sendall(data)
        host.shutdown(socket.SHUT_RDWR)

    # Not a daemon: if the relay ended with the host, the CLI would tell its model so and carry on.
    threading.Thread(target=forward).start()
    while data := host.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _relay(int(sys.argv[1]), os.environ["TURNBUCKLE_BRIDGE"])
