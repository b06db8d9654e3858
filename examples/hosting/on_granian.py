"""Alone on any ASGI server: `granian --interface asgi on_granian:app`."""

from shop import server

from simple_mcp import HttpTransport

app = HttpTransport(server, path="/mcp")
