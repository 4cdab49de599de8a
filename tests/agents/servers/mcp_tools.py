"""An MCP server made with the official package, in version 1 or 2. With an argument, it serves HTTP."""

import asyncio
import os
import sys

try:
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import FastMCP as Server  # type: ignore[no-redef]

server = Server("tools", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
async def wait(seconds: float) -> str:
    """Waits."""
    await asyncio.sleep(seconds)
    return "awake"


@server.tool()
def crash() -> str:
    """Ends the server's process."""
    os._exit(1)


if len(sys.argv) == 1:
    server.run()
else:
    from listening import serve

    serve(server.streamable_http_app())
