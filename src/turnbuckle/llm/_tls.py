"""TLS: which authorities a client trusts, and the certificate that it presents."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from turnbuckle.exceptions import UserError

if TYPE_CHECKING:
    from ssl import SSLContext

_File: TypeAlias = str | os.PathLike[str]
ClientCertOption: TypeAlias = _File | tuple[_File, _File] | tuple[_File, _File, str]


class ClientCert(NamedTuple):
    """PEM files. With no `key`, the certificate's file holds the key too."""

    certificate: str
    key: str | None = None
    password: str = ""

    def __repr__(self) -> str:
        return f"ClientCert({_shown(self.certificate)})"


def client_cert_from(option: ClientCertOption | None) -> ClientCert | None:
    """The certificate that `client_cert=` names, or else the one that the environment names."""
    match option:
        case None if named := os.environ.get("TURNBUCKLE_CLIENT_CERT"):
            return ClientCert(named, os.environ.get("TURNBUCKLE_CLIENT_KEY") or None)
        case None:
            return None
        case str() | os.PathLike():
            return ClientCert(os.fspath(option))
        case (str() | os.PathLike() as certificate, str() | os.PathLike() as key):
            return ClientCert(os.fspath(certificate), os.fspath(key))
        case (str() | os.PathLike() as certificate, str() | os.PathLike() as key, str() as password):
            return ClientCert(os.fspath(certificate), os.fspath(key), password)
    raise UserError(
        "client_cert= takes the path of a PEM file, (certificate, key), or (certificate, key, password)."
    )


def tls_context(client: ClientCert | None = None) -> SSLContext:
    """A shared context. It is made again when the client's files change, as short-lived certificates do."""
    authorities = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if client is None:
        return _context(authorities, None, ())
    try:
        changed = tuple(Path(file).stat().st_mtime_ns for file in (client.certificate, client.key) if file)
        return _context(authorities, client, changed)
    except OSError as error:  # which includes ssl.SSLError
        raise UserError(
            f"The client certificate {_shown(client.certificate)} cannot be used: {error.strerror}. "
            "It needs its own key, both as PEM files, and the password if the key is encrypted."
        ) from None


def _shown(file: str) -> str:
    """Return a file's name for an error, unless it is PEM text given by mistake, which may hold the key."""
    return "(PEM text, where a path belongs)" if "-----BEGIN" in file else repr(file)


@lru_cache(maxsize=64)
def _context(authorities: tuple[str | None, ...], client: ClientCert | None, _changed: object) -> SSLContext:
    import ssl

    # On Linux, OpenSSL's defaults are the system's store already, and truststore would read them again
    # for each connection, which holds the loop for tens of milliseconds.
    if any(authorities) or sys.platform not in ("darwin", "win32"):
        context = ssl.create_default_context()
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if client:
        # Even an empty password is passed, because OpenSSL would otherwise prompt on the terminal.
        context.load_cert_chain(client.certificate, client.key, client.password)
    return context
