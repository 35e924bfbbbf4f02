"""Whether mail addresses are within a pattern.

Mail programs take one piece of text for a list of recipients, and each reads odd text in its own way. So
text is split into addresses that are matched one by one, and text that is not plainly such a list has none.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from turnbuckle.policy._glob import Glob, has_wildcard
from turnbuckle.policy._hosts import _host
from turnbuckle.policy._spelling import fold
from turnbuckle.policy._targets import TextScope

FAMILIES = ("mail", "email")

# "%" and "!" would route a message onwards, "?" starts an encoded word, and a leading "-" is an option.
_ADDRESS = r"(?:[A-Za-z]++:)?\w[\w.+'=&#~^-]*+@[\w-]++(?:\.[\w-]++)*+"
_NAME = r"""(?:"[\w .,'&+()-]*+" *+|\w[\w .'&+-]*+)?"""
_RECIPIENT = rf" *+(?:({_ADDRESS})|{_NAME}<({_ADDRESS})>) *+(?:[,;]|\Z)"
_PATTERN = r"[\w.+'=&#~^:*?!\[\]-]+@[\w.*?!\[\]-]+"


class Address(NamedTuple):
    local: str
    domain: str


def is_pattern(pattern: str, *, for_mail: bool = False) -> bool:
    """Whether this is an address pattern.

    Outside mail effects it must end in a domain, since `left-pad@*` is a package.
    """
    if "@" not in pattern or not re.fullmatch(_PATTERN, pattern):
        return False
    return for_mail or re.search(r"\.[^\W\d_]{2,}\Z", pattern) is not None


def addresses(text: str) -> list[Address] | None:
    """The recipients in text such as `Ann <ann@acme.example>, bo@acme.example`, or None if ambiguous."""
    if not re.fullmatch(f"(?:{_RECIPIENT})++ *", text):
        return None
    split = ((bare or named).split("@") for bare, named in re.findall(_RECIPIENT, text))
    try:
        return [Address(local, _host(domain)) for local, domain in split]
    except ValueError:
        return None


class AddressPattern:
    """A pattern for mail addresses, matched strictly to allow an address and loosely to exclude one."""

    def __init__(self, pattern: str) -> None:
        local, domain = pattern.split("@")
        self._local, self._folded = Glob(local), Glob(fold(local))
        self.domain = ".".join(map(_label, domain.lower().split(".")))
        self._domain = Glob(self.domain)

    def admits(self, address: Address) -> bool:
        """Whether the address matches.

        Case counts before the "@", since only the receiving server knows if it matters.
        """
        return self._local.matches(address.local) and self._domain.matches(address.domain)

    def may_mean(self, address: Address) -> bool:
        """Whether a lenient server might deliver the address to a matching mailbox, as with `CEO+x@`."""
        local = fold(address.local)
        mailbox = local.rpartition(":")[2]
        names = (local, mailbox, mailbox.partition("+")[0])
        return self._domain.matches(address.domain) and any(map(self._folded.matches, names))


def _label(label: str) -> str:
    try:
        return label if label.isascii() or has_wildcard(label) else _host(label)
    except ValueError:
        return label  # no address can have it


class AddressScope(TextScope):
    """Targets that are recipients. Patterns that are not addresses match the whole text, as elsewhere."""

    def __init__(self, targets: Sequence[str] | None, exclude: Sequence[str], *, for_mail: bool) -> None:
        mail = {each for each in (*(targets or ()), *exclude) if is_pattern(each, for_mail=for_mail)}
        texts = [each for each in targets or ("*",) if each not in mail or not has_wildcard(each)]
        super().__init__(texts, exclude)
        self._admitted = [AddressPattern(each) for each in targets or () if each in mail]
        self._excluded = [AddressPattern(each) for each in exclude if each in mail]

    def admits(self, target: str) -> bool:
        found = addresses(target)
        if found is None:
            may_hide_one = self._excluded and "@" in self._loosely(target) and target not in self._exact
            return not may_hide_one and super().admits(target)
        if self.excludes(target) or any(
            self.excludes("@".join(address)) or any(each.may_mean(address) for each in self._excluded)
            for address in found
        ):
            return False
        return super().admits(target) or all(
            any(pattern.admits(address) for pattern in self._admitted) for address in found
        )
