"""URI templates with `{name}`, one `{+path}` and a closing `{?a,b}`, matched in linear time."""

import re
import sys
from urllib.parse import unquote

EXPRESSION = re.compile(r"\{([^{}]*)\}")
QUERY = re.compile(r"\{\?([^{}]*)\}\Z")
# A value that needs no decoding, and can do no harm.
ORDINARY = re.compile(r"[\w-][\w.-]*")
SLASH = re.compile(r"[/\\]")
DRIVE = re.compile(r"[A-Za-z]:[/\\]")
# On Windows these too lead out of any folder: a drive's current folder, and a device.
WINDOWS_PLACE = re.compile(
    r"^[a-z]:|(?:^|[/\\])(?:nul|con|prn|aux|conin\$|conout\$|com[1-9¹²³]|lpt[1-9¹²³]) *(?:[.:]|$)",
    re.IGNORECASE,
)
# What a client escapes though the author need not have: spaces, some signs, and all but ASCII.
NEEDLESS_ESCAPES = re.compile(r"(?:%(?:[89A-F][0-9A-F]|2[02]|3[CE]|5E|60|7C))+", re.IGNORECASE)


def readable(uri: str) -> str:
    """One spelling for a URI, whether or not it was percent-encoded on its way."""

    def decode(escapes: re.Match[str]) -> str:
        text = unquote(escapes[0])
        return escapes[0] if "\ufffd" in text else text

    return NEEDLESS_ESCAPES.sub(decode, uri) if "%" in uri else uri


class Template:
    def __init__(self, text: str) -> None:
        query = QUERY.search(text)
        self.query = query[1].split(",") if query else []
        parts = EXPRESSION.split(text[: query.start()] if query else text)
        self._literals = [readable(literal) for literal in parts[::2]]
        # FastMCP writes `{+path}` as `{path*}`.
        expressions = [f"+{one[:-1]}" if one.endswith("*") else one for one in parts[1::2]]
        self.names = [expression.removeprefix("+") for expression in expressions]
        paths = [at for at, expression in enumerate(expressions) if expression.startswith("+")]
        self._path = paths[0] if paths else None
        # The variable that takes whatever the others, matched from both ends, leave.
        self._middle = paths[0] if paths else len(self.names) - 1
        variables = self.names + self.query
        if (
            len(paths) > 1
            or not all(self._literals[1:-1])
            or not all(name.isidentifier() for name in variables)
            or len(set(variables)) < len(variables)
            or (query and "?" in text[: query.start()])
            or any(brace in literal for literal in self._literals for brace in "{}")
        ):
            raise ValueError(
                f"The template {text!r} is not supported: use distinct {{name}}s with text "
                "between them, at most one {+path}, and {?a,b} only at the end"
            )

    def match(self, uri: str) -> dict[str, str] | None:
        """The decoded variables. None if the URI doesn't fit, or could climb out of a folder."""
        uri, _, query = uri.partition("?") if self.query else (uri, "", "")
        parts = self._split(readable(uri))
        if parts is None or "#" in query:
            return None
        values = dict(zip(self.names, parts, strict=True))
        for pair in filter(None, query.split("&")):
            name, _, raw = pair.partition("=")
            if name not in self.query or name in values:
                return None
            values[name] = raw
        for at, (name, raw) in enumerate(values.items()):
            if ORDINARY.fullmatch(raw) and sys.platform != "win32":
                continue
            in_path = at < len(parts)
            try:
                value = values[name] = unquote(raw, errors="strict")
            except UnicodeError:
                return None
            if _climbs(value) or (in_path and ("?" in raw or "#" in raw)):
                return None
            if in_path and at != self._path and (SLASH.search(value) or value == "."):
                return None
        return values

    def _split(self, uri: str) -> list[str] | None:
        first, last = self._literals[0], self._literals[-1]
        if not self.names:
            return [] if uri == first else None
        if not uri.startswith(first) or not uri.endswith(last):
            return None
        start, end = len(first), len(uri) - len(last)
        leading, trailing = [], []
        for literal in self._literals[1 : self._middle + 1]:
            found = uri.find(literal, start + 1, end)
            if found < 0:
                return None
            leading.append(uri[start:found])
            start = found + len(literal)
        for literal in reversed(self._literals[self._middle + 1 : -1]):
            found = uri.rfind(literal, start, max(start, end - 1))
            if found < 0:
                return None
            trailing.append(uri[found + len(literal) : end])
            end = found
        return [*leading, uri[start:end], *reversed(trailing)] if start < end else None


def _climbs(value: str) -> bool:
    """Whether joining `value` to a folder could name something outside it."""
    rooted = SLASH.match(value) or DRIVE.match(value)
    rooted = rooted or (WINDOWS_PLACE.search(value) if sys.platform == "win32" else None)
    # Windows ignores the spaces that end a name.
    upward = any(segment.rstrip(" ") == ".." for segment in SLASH.split(value))
    return bool(rooted) or upward or "\0" in value
