"""The HTTP headers that mirror a modern request. A proxy may trust them, so they must be true."""

import base64
import re
from typing import Any

from ..features.context import Context
from ..features.tools import Tool
from ..wire.errors import HEADER_MISMATCH, MCPError
from ..wire.messages import JSON

NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(?:\.0+)?")


def check_request(ctx: Context, headers: dict[bytes, bytes]) -> None:
    required = ctx.link.must_mirror
    header = headers.get(b"mcp-method")
    if (required or header is not None) and header != ctx.method.encode():
        raise mismatch("Mcp-Method", headers)
    if ctx.method in NAMED_BY:
        header, name = headers.get(b"mcp-name"), ctx.params.get(NAMED_BY[ctx.method])
        if (required or header is not None) and not _mirrors(header, name):
            raise mismatch("Mcp-Name", headers)


def check_arguments(ctx: Context, headers: dict[bytes, bytes], tool: Tool, arguments: JSON) -> None:
    # Only these: the rule would refuse an extra that a `**kwargs` tool goes on to accept.
    roots = {path[0]: arguments.get(path[0]) for path in tool.mirrored.values()}
    try:
        # As the tool will see them: an object sent as a string must not slip past.
        converted = tool.rule.apply(roots)
    except (ValueError, RecursionError):
        return  # The call refuses them in its turn, with the better message.
    for name, path in tool.mirrored.items():
        value = converted
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        header = headers.get(name.encode())
        if (ctx.link.must_mirror or header is not None) and not _mirrors(header, value):
            raise mismatch(name.title(), headers)


def mismatch(name: str, headers: dict[bytes, bytes]) -> MCPError:
    problem = "does not match the body" if name.lower().encode() in headers else "is missing"
    return MCPError(HEADER_MISMATCH, f"Header mismatch: {name} {problem}")


def _mirrors(header: bytes | None, value: Any) -> bool:
    if header is None or value is None:
        return header is value
    text = _decode(header)
    if type(value) is bool:
        return text == str(value).lower()
    if type(value) is int:
        number = WHOLE_NUMBER.fullmatch(text or "")
        return number is not None and int(number[1]) == value
    return text is not None and text == value


def _decode(header: bytes) -> str | None:
    text = header.decode("latin-1")
    if not (text[:9] == "=?base64?" and text[-2:] == "?="):
        return text if text.isascii() and text.replace("\t", " ").isprintable() else None
    try:
        return base64.b64decode(header[len(b"=?base64?") : -len(b"?=")], validate=True).decode()
    except ValueError:
        return None
