"""The `simple-mcp` command."""

from .commands import main

__all__ = ["main"]
