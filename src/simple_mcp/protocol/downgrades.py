"""A result in the nearest form that an older revision knows. Handlers write only the newest."""

from functools import lru_cache
from typing import Any

import msgspec

from ..features.content import blocks_of
from ..wire.encoding import dumps
from ..wire.messages import JSON, present
from ..wire.revisions import REVISIONS, Revision

LISTS = ("tools", "prompts", "resources", "resourceTemplates")


def downgrade(result: JSON, revision: Revision) -> JSON:
    if "structuredContent" in result and "structuredContent" in revision.unknown:
        data = result.pop("structuredContent")
        result["content"] = result.get("content") or blocks_of([data])
    for name, value in result.items():
        if name in LISTS:
            result[name] = _entries(name, dumps(value), revision.version)
        elif name == "content":
            result[name] = [_block(block, revision) for block in value]
        elif name == "messages":
            result[name] = [{**one, "content": _block(one["content"], revision)} for one in value]
        elif name == "contents":
            result[name] = [revision.known(contents) for contents in value]
        elif name in ("capabilities", "serverInfo"):
            result[name] = revision.known(revision.known(value), f"{name}.")
    return result


def _block(block: JSON, revision: Revision) -> JSON:
    if block["type"] not in revision.unknown:
        return revision.known(block)
    if block["type"] == "resource_link":
        return {"type": "text", "text": block["uri"]}
    contents = present(uri="file:///audio", mimeType=block.get("mimeType"), blob=block["data"])
    return {"type": "resource", "resource": contents}


@lru_cache(maxsize=32)
def _entries(name: str, encoded: bytes, version: str) -> Any:
    revision = REVISIONS[version]
    entries = [revision.known(entry) for entry in msgspec.json.decode(encoded)]
    if name == "tools" and "tool annotations" in revision.unknown:
        entries = [present(**entry | {"annotations": None}) for entry in entries]
    return msgspec.Raw(dumps(entries))
