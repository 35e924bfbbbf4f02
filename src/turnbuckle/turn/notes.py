"""Names the namespaces for a tenant's notes, and marks the notes that were written after untrusted text.

Both use only `Store`'s methods for notes, so they work with every store. These namespaces contain a tab,
which `Memory` forbids in a user's namespace, so they cannot clash.
"""

from __future__ import annotations

from hashlib import sha256


def tenant_namespace(namespace: str, tenant: str | None) -> str:
    """Return the tenant's own namespace.

    It uses a digest, since a tenant's name could exceed the length limit.
    """
    return namespace if tenant is None else f"{namespace}\t{_digest(tenant)}"


def marks_namespace(namespace: str) -> str:
    """Return the namespace that holds a `mark` for each note that was written after untrusted text."""
    return f"{namespace}\tuntrusted"


def mark(text: str) -> str:
    """Return a one-word id for a note. It comes from the text, so it is known before the note is stored."""
    return _digest(text)


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:24]
