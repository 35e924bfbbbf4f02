"""Classifies the errors of a request, and removes keys from their messages."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from turnbuckle.exceptions import (
    ModelAPIError,
    ModelAuthenticationError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    ModelRateLimitError,
)

_LONGEST_DETAIL = 1000
_SHORTEST_SECRET = 6  # replacing a dummy key such as "x" would only garble the message

# `re` compiles these on first use, which keeps that cost out of start-up.
_TOO_LONG = (
    r"(?i)context[ _](length|window|size|limit)|(prompt|input)( is |_)too.long|maximum (prompt|model) length"
    r"|input token count.{0,40}exceeds|request_too_large|no user (query|message)"
    r"|reduce the length of the messages|input tokens exceed"
)
OUT_OF_CREDIT = (
    r"(?i)insufficient.(quota|balance|credits)|billing_hard_limit|spend_limit|credit.balance"
    r"|usage_limit_(exceeded|reached)|exceeded_current_quota_error|credits are depleted|spending (cap|limit)"
)
_DAILY_QUOTA = r"(?i)per.?day|daily (quota|limit)"
_BAD_KEY = r"API_KEY_INVALID|API key not valid|Incorrect API key"
_BAD_REGION = r"(?i)unsupported_country|not available in your (region|country)"
_BAD_CALL = r"tool_use_failed|output_parse_failed"  # Groq checks the model's calls itself
MODERATED = r"(?i)moderation|flagged|content.(filter|policy|management)|invalid_prompt"
NEEDS_RESPONSES = r"(?i)tools.{0,200}/v1/responses"
_STATUS_OF_TYPE = {
    "invalid": 400,
    "bad_request": 400,
    "authentication": 401,
    "billing": 402,
    "permission": 403,
    "not_found": 404,
    "too_large": 413,
    "rate_limit": 429,
    "quota": 429,
    "overloaded": 529,
}


class Failure(Exception):
    """A failed attempt, in the server's own words. Only its `public` form may leave this package."""

    def __init__(
        self,
        kind: type[ModelAPIError],
        detail: str,
        *,
        retryable: bool = True,
        status: int = 0,
        body: str = "",
        retry_after: float | None = None,
        mistake: str = "",
    ) -> None:
        super().__init__()  # no arguments, so that a traceback through here shows nothing
        self.kind, self.detail, self.retryable = kind, detail, retryable
        self.status, self.body, self.retry_after = status, body, retry_after
        self.mistake = mistake
        """The retry message for the model, if the failure was the model's own mistake."""

    def public(self, model: str, secrets: Collection[str], key_advice: str) -> ModelAPIError:
        detail, body = without(secrets, self.detail), without(secrets, self.body)
        detail = " ".join("".join(c if c.isprintable() else " " for c in detail[:_LONGEST_DETAIL]).split())
        message = f"{model} {detail}"
        if self.kind is ModelAuthenticationError:
            message += f" ({key_advice})"
        elif re.search(NEEDS_RESPONSES, body):
            message += " (Name the model with 'openai-responses:', at an address that has the Responses API.)"
        if not issubclass(self.kind, ModelHTTPError):
            return self.kind(model, message, retryable=self.retryable)
        return self.kind(
            self.status,
            model,
            _parsed(body),
            message=message,
            retryable=self.retryable,
            retry_after=self.retry_after,
        )


def without(secrets: Collection[str], text: str) -> str:
    forms = {form for secret in secrets for form in (secret, secret.rpartition(" ")[2])}
    forms |= {form.replace("/", "\\/") for form in forms}
    for secret in sorted(forms, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return text


def from_status(status: int, headers: Mapping[str, str], data: bytes) -> Failure:
    body = data.decode(errors="replace")
    failure = _classified(status, body, f"answered HTTP {status}")
    if 300 <= status < 400:
        failure.detail += " (Redirects are not followed. Set api_base to the final address.)"
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        failure.retryable = verdict == "true"
    if (pause := _retry_after(headers)) is not None:
        failure.retry_after = pause
    elif status == 429 and verdict != "true" and re.search(_DAILY_QUOTA, body):
        # Gemini's `retryDelay` is for its limits by the minute, even when the day's quota is spent.
        failure.retryable, failure.retry_after = False, None
    return failure


def from_payload(error: Any) -> Failure:
    """Make a failure from an error inside a 200 response. An error that names no cause counts as a 500."""
    fields = error if isinstance(error, dict) else {}
    labels = [str(fields.get(name))[:100] for name in ("code", "status_code", "status", "type")]
    numbers = (int(label) for label in labels if re.fullmatch("[45][0-9][0-9]", label))
    named = (status for label in labels for word, status in _STATUS_OF_TYPE.items() if word in label)
    status = next(numbers, None) or next(named, 500)
    return _classified(status, json.dumps({"error": error}), "reported an error")


def stopped(reason: str, status: int = 500, mistake: str = "") -> Failure:
    """A response whose stop reason is an error. `status` is the nearest that HTTP has."""
    failure = from_payload({"code": status, "message": f"it stopped with the reason {reason!r}"})
    failure.mistake = mistake
    return failure


def _classified(status: int, body: str, lead: str) -> Failure:
    kind, retryable = ModelHTTPError, status in (408, 409, 429) or (status >= 500 and status != 501)
    if status == 429:
        kind = ModelRateLimitError
    elif status == 403 and any(re.search(cause, body) for cause in (MODERATED, _BAD_REGION, OUT_OF_CREDIT)):
        pass  # the key is good
    elif status in (401, 403) or re.search(_BAD_KEY, body):
        kind = ModelAuthenticationError
    elif re.search(_TOO_LONG, body):
        kind, retryable = ModelContextWindowExceededError, False
    if re.search(OUT_OF_CREDIT, body):
        retryable = False
    explanation = _explanation(_parsed(body)) or body or "no explanation"
    is_mistake = status == 400 and re.search(_BAD_CALL, body)
    delay = re.search(r'"retryDelay":\s*"([0-9]{1,9}(?:\.[0-9]+)?)s"', body)  # Gemini's Retry-After
    return Failure(
        kind,
        f"{lead}: {explanation}",
        retryable=retryable,
        status=status,
        body=body,
        retry_after=float(delay[1]) if delay else None,
        mistake=f"Your tool call was refused, and did not run: {explanation:.1000}" if is_mistake else "",
    )


def _parsed(body: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body or None


def _explanation(value: Any) -> str | None:
    for _ in range(4):
        if isinstance(value, list) and value:
            value = value[0]
        elif isinstance(value, dict):
            metadata = value.get("metadata")  # where OpenRouter puts what the upstream provider said
            upstream = metadata.get("raw") if isinstance(metadata, dict) else None
            value = upstream or value.get("message") or value.get("error") or value.get("detail")
    return value if isinstance(value, str) else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
