"""Session ids that describe themselves, so that no node has to remember one.

An id is `1.<version>.<capability flags>.<random>.<digest of the random part and the subject>`.
"""

import os
import re
from functools import lru_cache
from typing import Any

from ..wire.calls import Peer, User
from ..wire.encoding import digest
from ..wire.errors import INVALID_REQUEST, MCPError
from ..wire.messages import JSON
from ..wire.revisions import HANDSHAKE_REVISIONS, Revision

SESSION_ID = re.compile(r"1\.([0-9-]{10})\.([0-9a-f]{2})\.([0-9a-f]{32})\.([0-9a-f]{32})")

# One bit each, in this order, for as long as the format is 1.
FLAGS = (
    ("elicitation", "form"),
    ("elicitation", "url"),
    ("sampling", None),
    ("sampling", "tools"),
    ("sampling", "context"),
    ("roots", None),
)


def describe(revision: Revision, declared: JSON, user: User | None, *, with_id: bool) -> Peer:
    """The peer that `initialize` agreed on. It is the same on a connection as through an id."""
    flags = sum(_declares(revision, declared, *flag) << bit for bit, flag in enumerate(FLAGS))
    if not with_id:
        return Peer(revision, _capabilities(flags))
    random = os.urandom(16).hex()
    binding = digest([random, user.subject if user else None])
    return Peer(
        revision, _capabilities(flags), f"1.{revision.version}.{flags:02x}.{random}.{binding}"
    )


def resume(session_id: str, user: User | None) -> Peer | None:
    """The peer that an id describes, or None if it is malformed. Another's id is refused."""
    if len(session_id) > 128:
        return None
    return _resume(session_id, user.subject if user else None)


@lru_cache(maxsize=1024)
def _resume(session_id: str, subject: str | None) -> Peer | None:
    match = SESSION_ID.fullmatch(session_id)
    if not match or match[1] not in HANDSHAKE_REVISIONS:
        return None
    if match[4] != digest([match[3], subject]):
        raise MCPError(INVALID_REQUEST, "Session not found", status=404)
    return Peer(HANDSHAKE_REVISIONS[match[1]], _capabilities(int(match[2], 16)), session_id)


def _declares(revision: Revision, declared: JSON, capability: str, feature: str | None) -> bool:
    features: Any = declared.get(capability)
    if not isinstance(features, dict) or {capability, f"{feature} {capability}"} & revision.unknown:
        return False
    # An elicitation capability that names no mode means forms.
    return feature is None or feature in features or (feature == "form" and "url" not in features)


def _capabilities(flags: int) -> JSON:
    capabilities: JSON = {}
    for bit, (capability, feature) in enumerate(FLAGS):
        if flags >> bit & 1:
            capabilities.setdefault(capability, {}).update({feature: {}} if feature else {})
    return capabilities
