"""Tools: their schemas, and their return values as results."""

import os
import re
import types
import typing
import warnings
from collections import abc
from collections.abc import Awaitable, Callable
from typing import Any, Self, Unpack, get_args, get_origin

import msgspec

from ..schemas.portable import values_of
from ..schemas.rules import Rule, unknown_field
from ..schemas.validation import compile_schema
from ..schemas.writing import UNTYPED, Writer, writer_for
from ..wire.messages import JSON, copy_of, field, present
from . import mirrored_headers
from .calls import HANDLING, Call
from .catalog import Catalog
from .content import WHOLE_SIZE, ToolResult, blocks_of, is_block, is_content, is_content_type
from .context import Context, context_of
from .definitions import Definition, Options, bad_arguments
from .long_lists import write_in_turns
from .parameters import members
from .row_texts import with_copy
from .sdks import TOOL_RESULTS, from_sdk, sdk_name
from .signatures import Signature

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
RESULT_KEYS = ("content", "structuredContent", "isError", "_meta")
STREAMED_TYPES = (abc.Iterator, abc.AsyncIterable, typing.IO)


class ToolOptions(Options, total=False):
    input_schema: JSON
    output_schema: JSON | None
    structured_output: bool | None
    task: Any
    app: Any


class Tool(Definition):
    """A function for the model to call. A schema that is not given comes from its hints."""

    kind = "tool"
    # An extension's. Once the arguments are good, it may give a result in place of the function's.
    intercept: Callable[[Context], Awaitable[JSON | None]] | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        input_schema: JSON | None = None,
        output_schema: JSON | types.EllipsisType | None = ...,
        structured_output: bool | None = None,
        task: Any = None,
        app: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(fn, **options)
        _check_name(self.name)
        self.task, self.app = task, app
        # As in FastMCP, None says that there is to be none.
        by_hint, output_schema = (True, None) if output_schema is ... else (False, output_schema)
        for schema in (input_schema, output_schema):
            if schema is not None and schema.get("type") != "object":
                raise ValueError(f'The schemas of {self.name} need "type": "object"')
        self._written = None if input_schema is None else compile_schema(input_schema)
        if self._written:
            self.read_arguments = self._read_as_written
        # Each header that mirrors an argument, with the path to that argument.
        plain = self.signature.is_plain and not self._written
        self.mirrored = (
            {} if plain else _mirrored_arguments((self._written or self.signature).published)
        )
        self._structured = structured_output is not False
        self._output: JSON | None = None
        self._writer: Writer = UNTYPED
        self._has_written_output = output_schema is not None
        if output_schema is not None:
            if not self._structured:
                raise ValueError(f"{self.name} has an output_schema, yet structured_output=False")
            self._output, self._writer = writer_for(compile_schema(output_schema))
        elif by_hint and self._structured and _declares_data(self.signature, structured_output):
            self._output, self._writer = self.signature.output
        elif structured_output:
            raise TypeError(
                f"For structured_output=True, the return type of {self.name} must be data"
            )
        # Whether a declared output is no object, and so goes inside one.
        self._wraps = self._output is not None and self._output.get("type") != "object"

    @property
    def rule(self) -> Rule:
        return (self._written or self.signature.arguments).rule

    @property
    def description(self) -> str | None:
        """A written schema takes no notes from the docstring, so then that stays whole."""
        whole = self._written and (self.options.get("description") or self.signature.doc)
        return whole or super().description

    def prefixed(self, prefix: str) -> Self:
        _check_name(prefix + self.name)
        return super().prefixed(prefix)

    def details(self) -> JSON:
        output = self._output
        if output is not None and self._wraps:
            inner = {keyword: value for keyword, value in output.items() if keyword != "$defs"}
            wrapper = {"type": "object", "properties": {"result": inner}, "required": ["result"]}
            output = present(**wrapper, **{"$defs": output.get("$defs")})
        schema = self._written.published if self._written else self.signature.input_schema
        return {"inputSchema": schema, "outputSchema": output}

    def _read_as_written(self, arguments: JSON) -> JSON:
        assert self._written
        signature = self.signature
        values: JSON = self._written.read(arguments).copy()
        # The schema may allow more, or demand less, than the function can take.
        fields = {one.attribute: one for one in signature.fields.values()}
        for name in values.keys() - fields.keys():
            if name in signature.reserved or not signature.extras:
                raise unknown_field(name, fields)
        for absent in fields.keys() - values.keys():
            if fields[absent].required:
                raise ValueError(f"Object missing required field `{absent}`")
            if absent and (factory := fields[absent].factory):
                values[absent] = factory()
        return values

    async def call(self, call: Call) -> JSON:
        if type(arguments := call.params.get("arguments")) is not dict:
            arguments = field(call.params, "arguments", dict, {})
        if self.intercept:
            call.keep_as_sent()
            try:
                self.read_arguments(copy_of(arguments))  # A record's own code may change them.
            except (ValueError, RecursionError) as error:
                raise bad_arguments(error) from None
            call.stage = HANDLING
            if (result := await self.intercept(context_of(call, self.lifespan))) is not None:
                return result
        value, declared = await self.invoke(call, arguments), self._output is not None
        if type(value) is str and not declared and len(value) <= WHOLE_SIZE:
            return {"content": [{"type": "text", "text": value}]}
        if (given := self._as_result(value)) is not None:
            return await self._as_given(given)
        if not declared and (value is None or not self._structured or is_content(value)):
            return {"content": blocks_of(value, self.mime_type)}
        data = await _as_object(self._writer, value, self._wraps)
        if type(data) is not bytes:  # It holds streams, which can be read only once.
            call.owes_text = not call.link.reads_streams(call)
            return {"content": [], "structuredContent": data}
        result = with_copy(data)
        return result | {"content": blocks_of(value)} if type(value) is str else result

    def _as_result(self, value: Any) -> ToolResult | None:
        """`value`, if it is a whole result and not only a part of one."""
        if isinstance(value, ToolResult):
            return value
        if (fields := from_sdk(value, *TOOL_RESULTS)) is not value:
            data = fields.get("structuredContent")
            if self._wraps and data and data.keys() == {"result"}:  # There, the author wraps it.
                fields["structuredContent"] = data["result"]
        # With an output schema, `{}` is an empty value and not an empty result.
        elif not _in_wire_shape(value) or not (
            self._output is None or (self._has_written_output and value)
        ):
            return None
        return ToolResult(*map(fields.get, RESULT_KEYS))

    async def _as_given(self, given: ToolResult) -> JSON:
        data, checked = given.structured_content, not given.is_error
        if data is not None or (checked and self._output is not None):
            writer = self._writer if checked else UNTYPED
            data = await _as_object(writer, data, checked and self._wraps)
            data = msgspec.Raw(data) if type(data) is bytes else data
        content = blocks_of(given.content, self.mime_type)
        failed = True if given.is_error else None
        return present(content=content, structuredContent=data, isError=failed, _meta=given.meta)


class Tools(Catalog[Tool]):
    async def call(self, call: Call) -> JSON:
        if type(name := call.params.get("name")) is not str:
            name = field(call.params, "name", str)
        tool = self.open_to_all.get(name) or await self.find(call, name)
        if tool.mirrored and call.peer.revision.modern and call.link.headers:
            mirrored_headers.check_arguments(
                call.link, tool, field(call.params, "arguments", dict, {})
            )
        return await tool.serve(call, tool.call)


def _check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise ValueError(f"A tool's name is 1 to 128 of A-Z a-z 0-9 _ - . not {name!r}")
    if not PORTABLE_NAME.fullmatch(name):
        advice = "has a dot or over 64 characters, and many hosts drop such tools"
        warnings.warn(f"The tool name {name!r} {advice}", stacklevel=3)


async def _as_object(writer: Writer, value: Any, wraps: bool) -> Any:
    """JSON as bytes, or plain data around streams."""
    written = await write_in_turns(writer, value)
    if type(written) is not bytes:
        return {"result": written} if wraps or type(written) is not dict else written
    wraps = wraps or not written.startswith(b"{")
    return b'{"result":%b}' % written if wraps else written


def _in_wire_shape(value: Any) -> bool:
    if not isinstance(value, dict) or not value.keys() <= set(RESULT_KEYS):
        return False
    content = value.get("content", [])
    return isinstance(content, list) and all(map(is_block, content))


def _declares_data(signature: Signature, text_too: bool | None) -> bool:
    """Whether the return annotation promises data. If it doesn't, the value decides."""
    options = [one for one in members(signature.returns) if one not in (None, types.NoneType)]
    if not any(text_too or option is not str for option in options):
        return False
    return not any(_may_be_content(option, signature.streams == "rows") for option in options)


def _may_be_content(hint: Any, yields_rows: bool) -> bool:
    cls = get_origin(hint) or hint
    if cls in (list, tuple, abc.Sequence):
        items = (member for arg in get_args(hint) or (Any,) for member in members(arg))
        return any(map(is_content_type, items))
    if is_content_type(hint) or cls in (typing.NoReturn, typing.Never):
        return True
    if not isinstance(cls, type):
        return False
    if cls is abc.Iterable or issubclass(cls, STREAMED_TYPES):
        return not yields_rows
    return issubclass(cls, (ToolResult, os.PathLike)) or sdk_name(cls) in TOOL_RESULTS


def _mirrored_arguments(schema: JSON) -> dict[str, tuple[str, ...]]:
    declared = len(values_of(schema, "x-mcp-header"))
    mirrored: dict[str, tuple[str, ...]] = {}
    pending: list[tuple[Any, tuple[str, ...]]] = [(schema, ())] if declared else []
    for node, path in pending:
        if isinstance(node, dict):
            pending += [(part, (*path, name)) for name, part in node.get("properties", {}).items()]
            header = node.get("x-mcp-header")
            kinds = {str(option.get("type")) for option in node.get("anyOf", [node])} - {"null"}
            primitive = len(kinds) == 1 and kinds <= {"string", "integer", "boolean"}
            if isinstance(header, str) and HEADER_NAME.fullmatch(header) and primitive:
                mirrored[f"mcp-param-{header.lower()}"] = path
    if len(mirrored) != declared:
        raise ValueError(
            "Each x-mcp-header needs a unique header name, on a string, integer or boolean "
            "that is reached through `properties` alone"
        )
    return mirrored
