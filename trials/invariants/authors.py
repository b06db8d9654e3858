"""What a server's author writes: a skill's front matter, and docstrings."""

import json
import re
from collections import Counter

from benchmarks.processes import scratch
from simple_mcp import SimpleMCP, Transport
from simple_mcp.extensions import Skills
from simple_mcp.features.docstrings import parse_docstring
from tests.support.messages import request

from .inputs import LOOP, rest_of

TAGS = [b"int", b"bool", b"float", b"null", b"binary", b"set", b"omap", b"pairs", b"timestamp"]
OPENINGS = [b"", b"description: ", b"description: About\n", b"description: About\na: "]
OPENINGS += [b"description: About\na: !!%b " % tag for tag in TAGS]


async def replies_of(server, message):
    return [reply async for reply in Transport(server).stream([message])]


def front_matter(source):
    """A skill is refused by the name of its file, or else it can be listed."""
    (folder := scratch() / "pdf").mkdir(exist_ok=True)
    start = b"---\nname: pdf\n" + source.PickValueInList(OPENINGS)
    (folder / "SKILL.md").write_bytes(start + rest_of(source) + b"\n---\n")
    try:
        server = SimpleMCP(extensions=[Skills(folder)])
    except ValueError as error:
        assert str(folder) in str(error)
        return
    [reply] = LOOP.run_until_complete(replies_of(server, request("skills/list")))
    [skill] = reply["result"]["skills"]
    assert skill["frontmatter"]["name"] == "pdf"
    assert len(json.dumps(skill, allow_nan=False)) < 2**20


def docstrings(source):
    """No word is lost but headings and the names and types of parameters, and none is made up."""
    doc = rest_of(source).decode(errors="replace")
    description, notes = parse_docstring(doc, ["a", "b"])
    kept = Counter(re.findall(r"\w+", " ".join([description or "", *notes.values()])))
    assert set(notes) <= {"a", "b"} and kept <= Counter(re.findall(r"\w+", doc))
    if not re.search(r"\b[ab]\b", doc):
        lost = Counter(re.findall(r"\w+", doc)) - kept
        assert set(lost) <= {"Args", "Arguments", "Parameters", "Params"}
