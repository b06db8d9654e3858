"""The `simple-mcp` command."""

from functools import partial

from . import commands

# On Windows, click would expand `$NAME` and `%NAME%` in a tool's arguments, however quoted.
main = partial(commands.main, windows_expand_args=False)

__all__ = ["main"]
