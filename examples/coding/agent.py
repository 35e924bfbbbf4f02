"""A coding agent. It reads freely, and asks before each edit and each command."""

import sys
from pathlib import Path

from turnbuckle import Agent
from turnbuckle.capabilities import FileSystem, ProjectInstructions, Shell
from turnbuckle.policy import Policy

INSTRUCTIONS = (
    "You fix code. Run the tests first, read before you edit, and make the smallest change that works. "
    "Never change a test to make it pass. Run the tests again before you say that you are done."
)


def coding_agent(repository, model=None, **options):
    python = [sys.prefix, sys.base_prefix]  # the sandbox hides all that it is not given
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    return Agent(
        model,
        name="coder",
        instructions=INSTRUCTIONS,
        capabilities=[
            ProjectInstructions(repository),
            FileSystem(repository, exclude=[".git", ".env"]),
            Shell(repository, read_paths=python, env={"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}),
        ],
        policy=Policy(deny=["network.access"]),
        **options,
    )


agent = coding_agent(Path.cwd())
