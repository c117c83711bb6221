"""A real `firstfault mcp`, with the SDK's own client on its standard input and output."""

import sys
from pathlib import Path

import pytest

from tests.needs import need_module


class Agent:
    """Calls the tools of a server that was started in `folder`."""

    def __init__(self, portal, client, folder):
        self.portal, self.client, self.folder = portal, client, folder

    def call(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        (content,) = result.content
        return result.is_error, content.text

    def ask(self, tool, **arguments):
        is_error, text = self.call(tool, **arguments)
        assert not is_error, text
        return text

    def refusal(self, tool, **arguments):
        is_error, text = self.call(tool, **arguments)
        assert is_error and "\n" not in text, text
        return text


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    need_module("mcp")
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, StdioServerParameters

    folder = tmp_path_factory.mktemp("project")
    (folder / "queue.py").write_text("raise SystemExit('a file of the project was imported')\n")
    program = str(Path(sys.executable).with_name("firstfault"))
    server = StdioServerParameters(command=program, args=["mcp"], cwd=folder)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, read_timeout_seconds=120)) as client,
    ):
        yield Agent(portal, client, folder)
