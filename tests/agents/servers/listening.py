"""Serves an ASGI app on a free port of the loopback interface."""

import socket
from typing import Any

import uvicorn


def serve(app: Any) -> None:
    """Prints the address, and serves. A WebSocket that misses a ping by 2 seconds is closed."""
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=2)
    uvicorn.Server(config).run([listener])
