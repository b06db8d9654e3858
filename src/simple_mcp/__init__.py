"""A streaming-first, stateless Model Context Protocol server library."""

from importlib import import_module
from typing import TYPE_CHECKING

from .features.content import Message, ToolResult
from .features.context import Context
from .features.media import Audio, Image
from .features.parameters import Depends
from .features.prompts import Prompt
from .features.questions import InputRequired
from .features.resources import Resource
from .features.tools import Tool
from .server import SimpleMCP
from .transports.pipeline import Transport
from .transports.stdio import StdioTransport
from .wire.errors import AuthError, MCPError, ToolError
from .wire.limits import Limits
from .wire.rows import Rows
from .wire.streams import Blob, Text
from .wire.users import User

if TYPE_CHECKING:
    from .transports.auth import BearerAuth
    from .transports.http import HttpTransport
else:

    def __getattr__(name):
        """A stdio server starts sooner without these."""
        if name not in ("BearerAuth", "HttpTransport"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".transports.http", __name__), name)


__all__ = [
    "Audio",
    "AuthError",
    "BearerAuth",
    "Blob",
    "Context",
    "Depends",
    "HttpTransport",
    "Image",
    "InputRequired",
    "Limits",
    "MCPError",
    "Message",
    "Prompt",
    "Resource",
    "Rows",
    "SimpleMCP",
    "StdioTransport",
    "Text",
    "Tool",
    "ToolError",
    "ToolResult",
    "Transport",
    "User",
]
