"""Decides which addresses a fetch may connect to. This does no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TypeAlias

from turnbuckle.exceptions import UserError

Networks: TypeAlias = tuple[IPv4Network | IPv6Network, ...]

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# `is_global` accepts these on some Python releases. The last is Azure's internal platform address.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "2001::/23", "2002::/16", "168.63.129.16/32")))


def allowed_networks(allow_private: bool | Sequence[str]) -> Networks:
    if isinstance(allow_private, bool):
        return (ip_network("0.0.0.0/0"), ip_network("::/0")) if allow_private else ()
    try:
        return tuple(map(ip_network, [allow_private] if isinstance(allow_private, str) else allow_private))
    except (TypeError, ValueError) as error:
        raise UserError(f"allow_private is True, or networks such as ['10.2.0.0/16']: {error}.") from None


def may_connect(text: str, allowed: Networks = ()) -> bool:
    """Whether an address is public or in `allowed`. One that wraps an IPv4 address is judged as that."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        address = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address
    if any(address in network for network in allowed):
        return True
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in n for n in _NOT_PUBLIC)
