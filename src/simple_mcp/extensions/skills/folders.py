"""Finding skills on disk, and reading their files. All of it blocks."""

import codecs
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

MAIN = "SKILL.md"
FRONT_MATTER = re.compile(r"\ufeff?---[ \t]*(\r?\n.*?)^---[ \t]*\r?$", re.M | re.S)
SKILL_NAME = re.compile(r"(?=.{1,64}\Z)[a-z0-9]+(-[a-z0-9]+)*")
# What every host must accept of one skill.
MOST_FILES, MOST_BYTES = 512, 16 * 1024 * 1024
FRONT_MATTER_SIZE = 1024 * 1024
# A file system's clock is coarse, so a file this new may change again and keep its times.
SETTLING_SECONDS = 2


class File(NamedTuple):
    path: str
    size: int
    # It differs whenever the content may.
    version: object


class Fingerprint(NamedTuple):
    size: int
    digest: str
    is_text: bool


class Skill(NamedTuple):
    """Its paths are those in URIs. Its directories include the ones above it."""

    main: str
    frontmatter: dict[str, Any]
    files: dict[str, File]
    directories: set[str]


def find_skills(folders: list[Path], wanted: str, report: Callable[[str], object]) -> list[Skill]:
    """Those that hold the path `wanted` or are under it, each followed by those nested in it."""
    skills: dict[str, Skill] = {}

    def search(folder: str, path: str, in_skill: bool) -> None:
        try:
            entries = _entries(folder)
            if any(one.name == MAIN for one in entries):
                if path in skills:
                    raise ValueError(f"another folder has {path}/{MAIN} too")
                skills[path], in_skill = _skill(folder, path), True
        except (OSError, ValueError, RecursionError) as error:
            report(f"Cannot serve the skills in {folder}: {error}")
            return
        for entry in entries:
            inner = f"{path}/{entry.name}".lstrip("/")
            if entry.is_dir(follow_symlinks=False):
                if in_skill or _overlap(inner, wanted):
                    search(entry.path, inner, in_skill)
            elif entry.is_symlink():
                report(f"Cannot serve {entry.path}: it is a link, so give it to Skills itself")
            elif entry.name.lower() == MAIN.lower() and not in_skill:
                report(f"Cannot serve {entry.path}: it must be spelled {MAIN}")

    for folder in folders:
        path = folder.name if os.path.lexists(folder / MAIN) else ""
        if _overlap(path, wanted):
            search(os.path.realpath(folder), path, False)
    return list(skills.values())


@lru_cache(maxsize=2**16)
def inspect_file(file: File) -> Fingerprint:
    digest, size, is_text = hashlib.sha256(), 0, True
    decode = codecs.getincrementaldecoder("utf-8")().decode
    with open_file(file.path) as opened:
        for chunk in chain(iter(partial(opened.read, 2**18), b""), [b""]):
            digest.update(chunk)
            size += len(chunk)
            try:
                is_text = is_text and "\0" not in decode(chunk, final=not chunk)
            except UnicodeError:
                is_text = False
    return Fingerprint(size, f"sha256:{digest.hexdigest()}", is_text)


def open_file(path: str) -> IO[bytes]:
    """Since it was found, a link may have taken its place, or that of a folder above it."""
    with ExitStack() as stack:
        opened = stack.enter_context(open(path, "rb", buffering=0))
        is_same = os.path.samestat(os.fstat(opened.fileno()), os.lstat(path))
        if not is_same or os.path.realpath(path) != path:
            raise FileNotFoundError(f"{path} was replaced as it was opened")
        stack.pop_all()
        return opened


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = (one for one in entries if one.name[0] != "." and one.name != "__pycache__")
        return sorted(shown, key=lambda entry: entry.name)


def _overlap(path: str, other: str) -> bool:
    """Whether one is the other, or holds it. The empty path holds all."""
    shorter, longer = sorted((path, other), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")


def _skill(folder: str, path: str) -> Skill:
    files, size, pending = {}, 0, [(folder, path)]
    for directory, at in pending:
        for entry in _entries(directory):
            if entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, f"{at}/{entry.name}"))
            elif not entry.is_file(follow_symlinks=False):
                raise ValueError(f"{entry.path} is a link or a special file")
            else:
                with suppress(FileNotFoundError):  # An editor's scratch file, say.
                    files[f"{at}/{entry.name}"] = file = _file(entry)
                    size += file.size
            if len(files) > MOST_FILES or size > MOST_BYTES:
                raise ValueError(f"a skill has at most {MOST_FILES} files, and 16 MiB in all")
    main, name = f"{path}/{MAIN}", path.rpartition("/")[2]
    if main not in files:
        raise ValueError(f"{MAIN} is no file")
    frontmatter = _frontmatter(files[main])
    if frontmatter.get("name") != name or not SKILL_NAME.fullmatch(name):
        rule = "its folder's: 1 to 64 of a-z and 0-9, with single hyphens between"
        raise ValueError(f"the name in {files[main].path} must be {rule}")
    above = map(str, PurePosixPath(path).parents[:-1])
    return Skill(main, frontmatter, files, {*above, *(at for _, at in pending)})


def _file(entry: os.DirEntry[str]) -> File:
    status = entry.stat(follow_symlinks=False)
    times = (status.st_mtime, status.st_ctime)
    is_settled = all(abs(time.time() - one) > SETTLING_SECONDS for one in times)
    return File(entry.path, status.st_size, (status.st_ino, *times) if is_settled else object())


@lru_cache(maxsize=2**12)
def _frontmatter(file: File) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor

    class Verbatim(SafeConstructor):
        """Hosts compare it with their own reading, and JSON has no dates."""

    Verbatim.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Verbatim
    try:
        with open_file(file.path) as opened:
            found = FRONT_MATTER.match(opened.read().decode())
        fields = _as_json(found and yaml.load(found[1]))
    except Exception as error:  # For a value that doesn't fit its tag, ruamel raises all kinds.
        raise ValueError(f"the front matter of {file.path} can't be read: {error}") from None
    description = fields.get("description") if isinstance(fields, dict) else None
    if not (isinstance(description, str) and 0 < len(description.strip()) <= 1024):
        rule = "front matter between --- lines, with a description of 1 to 1024 characters"
        raise ValueError(f"{file.path} must start with {rule}")
    return fields  # type: ignore[no-any-return]


def _as_json(value: object) -> Any:
    """A piece at a time, since a few lines of aliases can stand for gigabytes."""
    encoded = bytearray()
    for piece in json.JSONEncoder(allow_nan=False).iterencode(value):
        encoded += piece.encode()
        if len(encoded) > FRONT_MATTER_SIZE:
            raise ValueError("as JSON it is over 1 MiB")
    return json.loads(encoded)
