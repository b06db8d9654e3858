"""`User`: who is calling."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from .encoding import dumps
from .errors import INTERNAL_ERROR, MCPError, ToolError


@dataclass(frozen=True)
class User:
    """An authenticated caller. `expires_at` is in seconds since the epoch."""

    subject: str
    scopes: Collection[str] = ()
    claims: Mapping[str, Any] | None = None
    expires_at: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str) or not self.subject:
            raise ValueError("A user's subject must be a string, and not empty")
        # In a string, `in` would find "admin" within "not-admin".
        scopes = self.scopes.split() if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", tuple(scopes))


def portable(user: User) -> User:
    """For another node, as JSON. A claim that came back changed could change what it may do."""
    for name, claim in (user.claims or {}).items():
        with suppress(ToolError):
            if msgspec.json.decode(dumps({name: claim})) == {name: claim}:
                continue
        cause = f"The claim {name!r} ({type(claim).__name__}) can't be passed on as it is"
        raise MCPError(INTERNAL_ERROR, f"{cause}: give claims only JSON's types")
    # A subclass may have fields of its own, such as the token.
    return User(user.subject, user.scopes, user.claims, user.expires_at)
