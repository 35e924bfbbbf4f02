"""An agent whose worker is killed the moment that its tool runs."""

import os
import signal

from turnbuckle import Agent


async def refund() -> str:
    """Refund an order."""
    os.kill(os.getpid(), signal.SIGKILL)


agent = Agent("test", name="shop", tools=[refund])
