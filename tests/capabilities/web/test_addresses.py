"""The address guard as a pure function. Nothing here opens a socket."""

import pytest

from turnbuckle.capabilities._web._addresses import allowed_networks, may_connect
from turnbuckle.exceptions import UserError

NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1
    224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::10.0.0.1
    ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 localhost 0x7f.1
""".split()  # noqa: SIM905


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_not_public(address):
    assert not may_connect(address)


@pytest.mark.parametrize(
    "address",
    ["93.184.216.34", "172.32.0.1", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"],
)
def test_public(address):
    assert may_connect(address)


def test_allowing_one_network_allows_no_other():
    allowed = allowed_networks(["10.2.0.0/16"])
    answers = [
        may_connect(address, allowed) for address in ("10.2.3.4", "::ffff:10.2.3.4", "10.3.0.1", "::1")
    ]
    assert answers == [True, True, False, False]
    with pytest.raises(UserError, match="networks such as"):
        allowed_networks(["intranet"])
