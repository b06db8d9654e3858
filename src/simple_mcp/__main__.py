"""`python -m simple_mcp` is the `simple-mcp` command."""

from .cli import main

main(prog_name="simple-mcp")
