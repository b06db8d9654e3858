"""Finding the server that a target names: `file.py`, `file.py:name` or `module:name`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import click

from ..server import SimpleMCP
from ..transports.http import HttpTransport

# How a worker process learns what to serve.
TARGET_VARIABLE = "SIMPLE_MCP_TARGET"


class Target(NamedTuple):
    place: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Target":
        place, _, name = text.rpartition(":")
        place, name = (place, name) if place and name.isidentifier() else (text, "")
        return cls(os.path.abspath(place) if place.endswith(".py") else place, name)

    def __str__(self) -> str:
        return f"{self.place}:{self.name}" if self.name else self.place

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")

    def load(self) -> tuple[SimpleMCP, list[HttpTransport]]:
        """The server, and the `HttpTransport`s that its module has made for it."""
        values = vars(self._import())
        named = [values.get(self.name)] if self.name else list(values.values())
        apps = [value for value in named if isinstance(value, HttpTransport)]
        found = {
            *(app.server for app in apps),
            *(one for one in named if isinstance(one, SimpleMCP)),
        }
        if len(found) != 1:
            problem = (
                f"several servers: choose one with {self.place}:NAME" if found else "no server"
            )
            raise click.UsageError(f"{self} has {problem}")
        server = found.pop()
        assert isinstance(server, SimpleMCP)
        every = (value for value in values.values() if isinstance(value, HttpTransport))
        return server, apps or [app for app in every if app.server is server]

    def _import(self) -> ModuleType:
        sys.path.insert(0, os.path.dirname(self.place) if self.is_file else os.getcwd())
        if not self.is_file:
            try:
                return importlib.import_module(self.place)
            except ModuleNotFoundError as error:
                if not f"{self.place}.".startswith(f"{error.name}."):
                    raise
                raise click.UsageError(f"There is no module {self.place}") from None
        if not os.path.isfile(self.place):
            raise click.UsageError(f"There is no file {self.place}")
        stem = Path(self.place).stem
        name = f"_{stem}_target" if stem in sys.modules else stem
        spec = importlib.util.spec_from_file_location(name, self.place)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def app(self) -> HttpTransport:
        """The module's own transport if it has one, so that its authentication is never lost."""
        server, apps = self.load()
        if len(set(apps)) > 1:
            raise click.UsageError(
                f"{self} has several transports: choose one with {self.place}:NAME"
            )
        return apps[0] if apps else HttpTransport(server, path="/mcp")


def worker_app() -> HttpTransport:
    return Target.parse(os.environ[TARGET_VARIABLE]).app()
