"""Test agents, runtimes and clients of model APIs, with no key and no network."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports
from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Call, Drop, Error, Hold, Raw, Reply, Usage
from turnbuckle.testing._scripted_api import ScriptedAPI

if TYPE_CHECKING:
    from turnbuckle.testing.conformance import PROBES, ConformanceReport, ProbeResult, check_runtime
else:
    __getattr__ = lazy_exports(
        __name__, {"turnbuckle.testing.conformance": "PROBES ConformanceReport ProbeResult check_runtime"}
    )

__all__ = [
    "PROBES",
    "Call",
    "ConformanceReport",
    "Drop",
    "Error",
    "Hold",
    "ProbeResult",
    "Raw",
    "Reply",
    "Request",
    "ScriptedAPI",
    "Usage",
    "check_runtime",
]
