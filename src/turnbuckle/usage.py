"""What a request or a turn used, and the limits on it."""

from __future__ import annotations

from decimal import Decimal
from functools import cached_property

import msgspec

from turnbuckle._record import Editable, Record
from turnbuckle.exceptions import UsageLimitExceeded, UserError

__all__ = ["RequestUsage", "RunUsage", "UsageLimits"]


class RequestUsage(Record, frozen=True, kw_only=True):
    """One request's usage. `input_tokens` includes cached tokens, and `output_tokens` reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_reasoning_tokens: int = 0
    web_searches: int = 0
    """Searches on the provider's side, which it bills apart from tokens."""
    reported_cost: Decimal | None = None
    """US dollars, where the provider or runtime states the cost itself."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class RunUsage(Editable, kw_only=True, omit_defaults=True, dict=True):
    """A running total of usage. A delegation's usage counts towards its caller's."""

    requests: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_reasoning_tokens: int = 0
    web_searches: int = 0
    by_request: list[tuple[str | None, str | None, RequestUsage]] = msgspec.field(default_factory=list)
    """Provider, model and usage of each request. Prices depend on the size of each, not on the sum."""

    @cached_property
    def _turns(self) -> set[str | None]:
        """The ids of the turns already counted here, so that a resumed turn is not counted twice."""
        return set()

    def add(self, usage: RequestUsage, provider: str | None = None, model: str | None = None) -> None:
        """Count one model request."""
        self.requests += 1
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cache_read_tokens += usage.cache_read_tokens
        self.cache_write_tokens += usage.cache_write_tokens
        self.output_reasoning_tokens += usage.output_reasoning_tokens
        self.web_searches += usage.web_searches
        self.by_request.append((provider, model, usage))

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> Decimal | None:
        """US dollars for the requests whose price is known, or None if none is."""
        known = [cost for request in self.by_request if (cost := request_cost(*request)) is not None]
        return sum(known, Decimal()) if known else None

    def __call__(self) -> RunUsage:
        """Lets `result.usage()` work as well as `result.usage`."""
        return self

    def __repr__(self) -> str:
        counts = (f"{name}={value}" for name in self.__struct_fields__[:-1] if (value := getattr(self, name)))
        return f"RunUsage({', '.join(counts)})"


def request_cost(provider: str | None, model: str | None, usage: RequestUsage) -> Decimal | None:
    """US dollars for one request, from the price list that genai-prices ships."""
    if usage.reported_cost is not None or not model:
        return usage.reported_cost
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        web_searches=usage.web_searches or None,
    )
    try:
        return genai_prices.calc_price(counts, model, provider_id=provider).total_price
    except (LookupError, ValueError):  # an unlisted model, or counts that contradict each other
        return None


class UsageLimits(Record, frozen=True, kw_only=True):
    """Limits on one turn; None lifts a limit. The default ends a runaway loop."""

    request_limit: int | None = 50
    tool_calls_limit: int | None = None
    input_tokens_limit: int | None = None
    output_tokens_limit: int | None = None
    total_tokens_limit: int | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if (limit := getattr(self, name)) is not None and not isinstance(limit, int | float):
                raise UserError(f"{name} is a number, or None for no limit, not {limit!r:.80}.")

    def check_before_request(self, usage: RunUsage, steps: int = 0) -> None:
        """Raise if a limit is reached.

        `steps` counts too, since a hook that answers for the model can also loop.
        """
        _check("request_limit", self.request_limit, max(usage.requests, steps) + 1)

    def check_before_tool_calls(self, usage: RunUsage, count: int) -> None:
        _check("tool_calls_limit", self.tool_calls_limit, usage.tool_calls + count)

    def check_tokens(self, usage: RunUsage) -> None:
        if self.input_tokens_limit is self.output_tokens_limit is self.total_tokens_limit is None:
            return
        _check("input_tokens_limit", self.input_tokens_limit, usage.input_tokens)
        _check("output_tokens_limit", self.output_tokens_limit, usage.output_tokens)
        _check("total_tokens_limit", self.total_tokens_limit, usage.input_tokens + usage.output_tokens)


def _check(name: str, limit: int | None, needed: int) -> None:
    if limit is not None and needed > limit:
        error = UsageLimitExceeded(
            f"This turn needs {needed}, past its {name} of {limit}. "
            f"If that is expected, pass usage_limits=UsageLimits({name}=...)."
        )
        error.limit_name = name
        raise error
