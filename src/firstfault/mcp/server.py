"""The MCP server, on the official SDK.

A tool runs in a worker process. So a call that is cancelled stops, one that crashes does not end
the server, and `triage` forks from a process that has no threads.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from anyio import BrokenWorkerProcess, to_process
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import ValidationError

from firstfault import __version__
from firstfault.mcp.answers import error_line
from firstfault.mcp.tools import TOOLS, call_in
from firstfault.model.errors import InputError

_INSTRUCTIONS = (
    "firstfault finds the first fault in a failed or hung distributed PyTorch job. Its tools only "
    "read. Trust a `confirmed` cause, verify a `likely` one, and for `cause unknown` collect what "
    "`next` asks for. A flag that a report names, such as --verbose, is for the command line."
)


class _Server(MCPServer[None]):
    """Reports wrong arguments in one line, where the SDK gives pydantic's several."""

    async def call_tool(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().call_tool(*arguments, **options)
        except ToolError as error:
            if not isinstance(error.__cause__, ValidationError):
                raise
            wrong = (f"`{each['loc'][0]}`: {each['msg']}" for each in error.__cause__.errors())
            raise ToolError(error_line("; ".join(wrong))) from None


def serve() -> None:
    """Answer on standard input and output until the client closes them."""
    server = _Server(
        "firstfault", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING"
    )
    for tool in TOOLS:
        server.add_tool(
            _in_a_worker(tool, Path.cwd()),
            description=inspect.getdoc(tool),
            annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
            structured_output=False,
        )
    # A worker starts as `python -m`, which would import a project's own `queue.py` from here.
    os.chdir(Path(__file__).parent)
    server.run()


def _in_a_worker(tool: Callable[..., str], folder: Path) -> Callable[..., Awaitable[str]]:
    @wraps(tool)
    async def call(**arguments: Any) -> str:
        work = partial(call_in, folder, partial(tool, **arguments))
        try:
            return await to_process.run_sync(work, cancellable=True)
        except InputError as error:
            raise ToolError(error_line(str(error))) from None
        except BrokenWorkerProcess:
            raise ToolError("the process that read the input was killed, or crashed") from None

    return call
