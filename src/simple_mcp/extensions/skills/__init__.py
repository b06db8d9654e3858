"""Skills: folders of instructions for a model, served as resources with a manifest."""

import asyncio
import logging
import mimetypes
import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ... import Blob, Context, MCPError, Resource, Text
from ..seam import Extension
from .folders import MAIN, File, Skill, find_skills, inspect_file, open_file

NAME, SCHEME = "io.modelcontextprotocol/skills", "skill://"
INVALID_PARAMS = -32602
# The files may change at any time, and a rule may hide a skill from some.
CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
JSON = dict[str, Any]


class Skills(Extension):
    """Each folder is a skill, or holds skills at any depth."""

    def __init__(self, *folders: os.PathLike[str] | str) -> None:
        try:
            import ruamel.yaml  # noqa: F401
        except ImportError as error:
            raise ImportError("Skills needs the `skills` extra of simple-mcp-py") from error
        if not folders:
            raise TypeError("Skills takes one folder or more")
        methods = {"skills/list": self._list, "skills/get": self._get}
        methods["resources/directory/read"] = self._read_directory
        super().__init__(NAME, settings={"directoryRead": True}, methods=methods)
        self.folders = [Path(os.path.abspath(folder)) for folder in folders]
        find_skills(self.folders, "", _refuse)
        # Once it serves, a bad skill must not take the others with it, or flood the log.
        self._warn = lru_cache(1024)(partial(logging.getLogger("simple_mcp").warning, "%s"))

    def __str__(self) -> str:
        return f"Skills({', '.join(repr(str(folder)) for folder in self.folders)})"

    def covers(self, other: Extension) -> bool:
        return isinstance(other, Skills) and set(other.folders) <= set(self.folders)

    async def resources(self, ctx: Context, uri: str | None) -> list[Resource]:
        """A list has each skill's main file alone."""
        skills, files = await self._visible(ctx, SCHEME if uri is None else uri)
        return list(files.values()) if uri else [files[skill.main] for skill in skills]

    async def _list(self, ctx: Context) -> JSON:
        skills, _ = await self._visible(ctx, SCHEME)
        page = self.page(ctx, "skills", skills)
        return page | {"skills": await self._entries(page["skills"])} | CACHE_HINTS

    async def _get(self, ctx: Context) -> JSON:
        skills, _ = await self._visible(ctx, uri := _uri_in(ctx))
        for entry in await self._entries([one for one in skills if one.main == _path(uri)]):
            return {"skill": entry} | CACHE_HINTS
        raise MCPError(INVALID_PARAMS, f"Unknown skill: uri names the {MAIN} of one")

    async def _read_directory(self, ctx: Context) -> JSON:
        skills, files = await self._visible(ctx, uri := _uri_in(ctx))
        directories = {one for skill in skills for one in skill.directories}
        if (path := _path(uri)) not in directories:
            raise MCPError(INVALID_PARAMS, "Unknown directory")
        children = sorted(one for one in [*files, *directories] if one.rpartition("/")[0] == path)
        entries = [files[one].entry if one in files else _directory(one) for one in children]
        return self.page(ctx, "resources", entries)

    async def _visible(self, ctx: Context, uri: str) -> tuple[list[Skill], dict[str, Resource]]:
        """The skills near `uri`, and their files. A manifest is whole, and so is a skill."""
        if not uri.startswith(SCHEME):
            return [], {}

        def find() -> tuple[list[Skill], dict[str, Resource]]:
            skills = find_skills(self.folders, _path(uri), self._warn)
            return skills, {path: _resource(one, path) for one in skills for path in one.files}

        (skills, files), visible = await asyncio.to_thread(find), []
        for skill in skills:
            if await self.admits(ctx, *(files[path] for path in skill.files)):
                visible.append(skill)
            await asyncio.sleep(0)
        return visible, {path: files[path] for skill in visible for path in skill.files}

    async def _entries(self, skills: list[Skill]) -> list[JSON]:
        entries = []
        for skill in skills:
            try:
                entries.append(await asyncio.to_thread(_entry, skill))
            except OSError as error:
                self._warn(f"Cannot serve a skill: {error}")
        return entries


def _entry(skill: Skill) -> JSON:
    by_uri = {_uri(path): inspect_file(file) for path, file in skill.files.items()}
    files = [{"uri": uri, "size": one.size, "digest": one.digest} for uri, one in by_uri.items()]
    return {"uri": _uri(skill.main), "frontmatter": skill.frontmatter, "resources": files}


def _resource(skill: Skill, path: str) -> Resource:
    guess, compression = mimetypes.guess_type("./" + path)
    mime_type = "text/markdown" if path.endswith(".md") else None if compression else guess
    options: Any = {"name": _name(path), "mime_type": mime_type}
    if path == skill.main:
        options |= {key: skill.frontmatter[key] for key in ("name", "description")}
    return Resource(_uri(path), partial(_read, skill.files[path]), **options)


def _read(file: File) -> Text | Blob | None:
    # As UTF-8 with its BOM and its line ends, so that a client gets back the bytes of the digest.
    try:
        is_text, opened = inspect_file(file).is_text, open_file(file.path)
    except FileNotFoundError:
        return None
    return Text(opened, encoding="utf-8") if is_text else Blob(opened)


def _directory(path: str) -> JSON:
    return {"uri": _uri(path), "name": _name(path), "mimeType": "inode/directory"}


def _name(path: str) -> str:
    return os.fsencode(path).rpartition(b"/")[2].decode(errors="replace")


def _uri(path: str) -> str:
    return SCHEME + quote(os.fsencode(path), safe="/!$&'()*+,;=:@")


def _path(uri: str) -> str:
    """It is only ever compared with what the folders hold, and never opened."""
    return unquote(uri.removeprefix(SCHEME), errors="surrogateescape")


def _uri_in(ctx: Context) -> str:
    if not isinstance(uri := ctx.params.get("uri"), str):
        raise MCPError(INVALID_PARAMS, 'Invalid params: "uri" must be a string')
    return uri


def _refuse(problem: str) -> None:
    raise ValueError(problem)
