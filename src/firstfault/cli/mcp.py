"""`firstfault mcp`: tools for a coding agent."""

from __future__ import annotations

import shlex
import sys
from importlib.resources import files

import click

from firstfault.cli.output import write
from firstfault.model.errors import InputError


@click.command()
@click.option("--skill", is_flag=True, help="Print the skill file, and start no server.")
def command(skill: bool) -> None:
    """Serve the reports to a coding agent, over MCP.

    The agent starts this, and talks to it on standard input and output. It only reads.

    \b
    Example: firstfault mcp --skill > SKILL.md
    """
    if skill:
        write((files("firstfault.mcp") / "SKILL.md").read_text(encoding="utf-8"), None)
        return
    try:
        from firstfault.mcp.server import serve
    except ImportError as error:  # the SDK is missing, or is of its first version
        if (error.name or "").partition(".")[0] not in ("mcp", "anyio", "pydantic"):
            raise
        # The `pip` on the PATH is often the job's, and not that of firstfault's environment.
        install = shlex.join([sys.executable, "-m", "pip", "install", "mcp>=2.4,<3"])
        raise InputError(f"this needs the MCP SDK: run `{install}`") from None
    serve()
