"""The HTTP headers that mirror a modern request. A proxy may trust them, so they must be true."""

import base64
import re
from typing import Any

from ..wire.errors import HEADER_MISMATCH, MCPError
from ..wire.messages import JSON
from .calls import Link

ENCODED_VALUE = re.compile(rb"=\?base64\?(.*)\?=")
PLAIN_VALUE = re.compile(rb"(?!=\?base64\?.*\?=\Z)[\t -~]*")
WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(?:\.0+)?")


def check(link: Link, name: str, value: Any) -> None:
    header = link.headers.get(name.lower().encode())
    if (link.must_mirror or header is not None) and not _mirrors(header, value):
        raise mismatch(name, link.headers)


def check_arguments(link: Link, tool: Any, arguments: JSON) -> None:
    try:
        # Only these: the rule would refuse an extra that a `**kwargs` tool goes on to accept.
        named = tool.rule.named(arguments)
        roots = {path[0]: named.get(path[0]) for path in tool.mirrored.values()}
        # As the tool will see them: an object sent as a string must not slip past.
        converted = tool.rule.apply(roots)
    except (ValueError, RecursionError):
        return  # The call refuses them in its turn, with the better message.
    for name, path in tool.mirrored.items():
        value = converted
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        check(link, name.title(), value)


def mismatch(name: str, headers: dict[bytes, bytes]) -> MCPError:
    problem = "does not match the body" if name.lower().encode() in headers else "is missing"
    return MCPError(HEADER_MISMATCH, f"Header mismatch: {name} {problem}")


def _mirrors(header: bytes | None, value: Any) -> bool:
    if header is None:
        return value is None
    text = header.decode() if PLAIN_VALUE.fullmatch(header) else _from_base64(header)
    if type(value) is str:
        return text == value
    if type(value) is bool:
        return text == str(value).lower()
    number = WHOLE_NUMBER.fullmatch(text or "")
    return type(value) is int and number is not None and int(number[1]) == value


def _from_base64(header: bytes) -> str | None:
    encoded = ENCODED_VALUE.fullmatch(header)
    try:
        return base64.b64decode(encoded[1], validate=True).decode() if encoded else None
    except ValueError:
        return None
