"""Shapes to give to the fuzzer's bytes."""

import asyncio
import itertools

LOOP = asyncio.new_event_loop()
SCALARS = [None, True, False, 0, 1, -1, 2**64, 1.0, 0.1, 1e308, ""]


def rest_of(source):
    return source.ConsumeBytes(source.remaining_bytes())


def some_bytes(source, most=40):
    return source.ConsumeBytes(source.ConsumeIntInRange(0, most))


def some_text(source):
    return some_bytes(source).decode(errors="replace")


def split(source, start=b""):
    """`start` and the rest of the input, cut at a few places."""
    cuts = [source.ConsumeIntInRange(0, 255) for _ in range(6)]
    data = start + rest_of(source)
    places = [0, *sorted(cut * len(data) // 255 for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(places)]


def some_json(source, words, depth=3):
    """Its keys, and some of its strings, are among `words`."""
    kind, size = source.ConsumeIntInRange(0, 4 if depth else 2), source.ConsumeIntInRange(0, 3)
    if kind < 3:
        return some_text(source) if kind == 2 else source.PickValueInList([SCALARS, words][kind])
    items = [some_json(source, words, depth - 1) for _ in range(size)]
    return items if kind == 3 else {source.PickValueInList(words): item for item in items}


def mutated(source, value, words):
    """A copy with other JSON at one place in it."""
    if not isinstance(value, dict) or source.ConsumeIntInRange(0, 7) == 7:
        return some_json(source, words)
    key = source.PickValueInList([*value] if value and source.ConsumeBool() else words)
    return value | {key: mutated(source, value.get(key), words)}
