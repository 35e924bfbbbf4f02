"""The conformance suite, which checks that a runtime does what it declares and keeps the host's promises."""

from turnbuckle.testing.conformance._report import ConformanceReport, ProbeResult
from turnbuckle.testing.conformance._suite import PROBES, check_runtime

__all__ = ["PROBES", "ConformanceReport", "ProbeResult", "check_runtime"]
