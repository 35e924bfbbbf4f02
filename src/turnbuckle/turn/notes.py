"""Where a store keeps a tenant's notes, and how it remembers which ones followed untrusted text.

Both use only `Store`'s methods for notes, so they work with every store. The names have a tab in them,
which `Memory` allows in no namespace.
"""

from __future__ import annotations

from hashlib import sha256


def tenant_namespace(namespace: str, tenant: str | None) -> str:
    """A tenant's name can be as long as a store's whole namespace, so a digest stands for it."""
    return namespace if tenant is None else f"{namespace}\t{_digest(tenant)}"


def marks_namespace(namespace: str) -> str:
    """Holds the `mark` of each of the namespace's notes that was written after untrusted text."""
    return f"{namespace}\tuntrusted"


def mark(text: str) -> str:
    """One word that names a note, and that is known before the note is stored."""
    return _digest(text)


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:24]
