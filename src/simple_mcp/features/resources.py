"""Resources, fixed or templated, and their return values as contents."""

import os
from collections.abc import Callable
from typing import Any, Self, Unpack

from ..schemas.writing import UNTYPED, Writer, as_text
from ..wire.errors import INVALID_PARAMS, MCPError, ToolError, over
from ..wire.messages import JSON, field
from ..wire.streams import Blob, String, Text
from .calls import Call
from .catalog import Catalog, Shelf, admits
from .content import (
    BYTES,
    SEQUENCES,
    Linkable,
    contents_of,
    file_stream,
    is_block,
    is_content_class,
    with_slices,
)
from .definitions import Definition, Options
from .long_lists import write_in_turns
from .media import Media
from .sdks import CONTENT, from_sdk, sdk_name
from .templates import Template, readable

CONTENTS = ("TextResourceContents", "BlobResourceContents", "ResourceContent")


class Resource(Definition, Linkable):
    """What a URI holds. The variables of a template are the function's parameters."""

    kind = "resource"

    def __init__(self, uri: str, fn: Callable[..., Any], **options: Unpack[Options]) -> None:
        # FastMCP's users write a template as a path, too.
        if not isinstance(uri, str) or not (":" in uri or (uri.startswith("/") and "{" in uri)):
            raise ValueError('A resource needs a URI with a scheme, such as "docs://readme"')
        super().__init__(fn, **options)
        self.uri = uri
        self.key = uri if "{" in uri else readable(uri)
        if not self.name.isidentifier() and "name" not in options:
            self.name = uri
        self.template = Template(uri) if "{" in uri else None
        variables = {*self.template.names, *self.template.query} if self.template else set()
        fields = self.signature.fields
        required = (
            set(self.signature.published.get("required", ())) if variables or fields else set()
        )
        unused = set() if self.signature.extras else variables - fields.keys()
        if unmatched := unused | (required - variables):
            raise ValueError(f"{uri} and its function disagree on: {', '.join(sorted(unmatched))}")

    @property
    def description(self) -> str | None:
        """The whole docstring, since a template has no place for notes on its variables."""
        return self.options.get("description") or self.signature.doc

    def details(self) -> JSON:
        return {"uriTemplate" if self.template else "uri": self.uri, "mimeType": self.mime_type}

    def prefixed(self, prefix: str) -> Self:
        return self

    def link(self) -> JSON:
        if self.template:
            raise ToolError("Cannot link to a template")
        return {"type": "resource_link", **self.entry}

    async def read(self, uri: str, variables: JSON, call: Call) -> JSON:
        value = await self.invoke(call, variables)
        if value is None:
            raise not_found(call, uri)
        value = from_sdk(value, "ReadResourceResult", "ResourceResult", uri=uri)
        if _in_wire_shape(value):
            return {**value, "contents": [with_slices(one) for one in value["contents"]]}
        kinds = set(map(type, value)) if isinstance(value, SEQUENCES) else ()
        several = any(is_content_class(kind) or sdk_name(kind) in CONTENTS for kind in kinds)
        if several:
            return {"contents": [await self._contents(item, uri, UNTYPED) for item in value]}
        return {"contents": [await self._contents(value, uri, self.signature.records)]}

    async def _contents(self, item: Any, uri: str, writer: Writer) -> JSON:
        if sdk_name(type(item)) in CONTENTS:
            return with_slices(from_sdk(item, *CONTENTS, uri=uri))
        if isinstance(item, Media) or sdk_name(type(item)) in CONTENT:
            item = from_sdk(item, *CONTENT)
            if "data" in item:
                return {"uri": uri, "mimeType": item["mimeType"], "blob": item["data"]}
            item = item.get("text", item)
        item = file_stream(item) or item
        if isinstance(item, (Text, Blob, *BYTES)):
            stream = item if isinstance(item, String) else Blob(item)
            return contents_of(stream, stream.uri or uri, self.mime_type)
        if is_block(item) and item.keys() == {"type", "resource"}:
            return with_slices(item["resource"])
        if isinstance(item, Linkable):
            raise ToolError("Cannot send a resource link as a resource's contents")
        if isinstance(item, (str, os.PathLike)):
            text: str | Text
            text, mime_type = os.fsdecode(item), "text/plain"
        else:
            text, mime_type = as_text(await write_in_turns(writer, item)), "application/json"
        return with_slices({"uri": uri, "mimeType": self.mime_type or mime_type, "text": text})


class Resources(Catalog[Resource]):
    async def locate(
        self, call: Call, uri: str, shelf: Shelf[Resource] | None = None
    ) -> tuple[Resource, JSON] | None:
        """The first definition that fits decides. If it denies, no wider template is tried."""
        shelf = shelf or await self.shelf_for(call, readable(uri))
        resource, variables = shelf.fixed.get(readable(uri)), {}
        for candidate in () if resource else shelf.templates.values():
            if candidate.template and (matched := candidate.template.match(uri)) is not None:
                resource, variables = candidate, matched
                break
        if resource is None or not await admits(call, resource):
            return None
        return resource, variables


def checked_uri(call: Call, given: Any) -> str:
    uri, bound = field({"uri": given}, "uri", str), call.quotas.limits.uri_length
    if len(uri) > bound:
        raise MCPError(INVALID_PARAMS, f"The URI is {over('uri_length', bound)}")
    return uri


def not_found(call: Call, uri: str) -> MCPError:
    return MCPError(call.peer.revision.resource_not_found, "Resource not found", {"uri": uri})


def _in_wire_shape(value: Any) -> bool:
    if not isinstance(value, dict) or not value.keys() <= {"contents", "_meta"}:
        return False
    contents = value.get("contents")
    return isinstance(contents, list) and bool(contents) and all(map(_is_contents, contents))


def _is_contents(value: Any) -> bool:
    return isinstance(value, dict) and "uri" in value and ("text" in value or "blob" in value)
