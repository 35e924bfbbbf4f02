"""Two tenants' customers and staff, known to the server by the name in a header."""

from tests.server.support import TOKENS, Client
from turnbuckle.policy import Principal
from turnbuckle.server import Caller

EVERYTHING = ["run", "approve", "erase"]
CALLERS = {
    "ann": Caller(Principal("ann", tenant="acme")),
    "al": Caller(Principal("al", tenant="acme"), EVERYTHING),
    "bo": Caller(Principal("bo", tenant="acme", roles=["lead"]), EVERYTHING, sees="tenant"),
    "cy": Caller(Principal("cy", tenant="acme", roles=["finance"]), EVERYTHING, sees="tenant"),
    "di": Caller(Principal("di", tenant="acme"), EVERYTHING, sees="tenant"),
    "zed": Caller(Principal("zed", tenant="zenith", roles=["lead"]), EVERYTHING, sees="tenant"),
    "zenith's ann": Caller(Principal("ann", tenant="zenith"), EVERYTHING),
    "staff of no tenant": Caller(Principal("nat", roles=["lead"]), EVERYTHING, sees="tenant"),
}


async def authenticate(request):
    return CALLERS.get(request.headers.get("x-user"))


class People(Client):
    """`by` may name a token or one of `CALLERS`."""

    def request(self, method, path, by="ops", headers=(), **options):
        if by in TOKENS:
            return super().request(method, path, by, headers, **options)
        return super().request(method, path, None, {"x-user": by, **dict(headers)}, **options)

    async def all_of(self, path, key, **query):
        """Every row of a list, a page at a time."""
        rows, cursor = [], {}
        while True:
            page = await self.get(path, **query, **cursor)
            rows += page[key]
            assert page["more"] == (page["cursor"] is not None)
            if not page["more"]:
                return rows
            cursor = {"cursor": page["cursor"]}
