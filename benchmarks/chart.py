"""The README's chart, as plain SVG in colours that show on light and dark pages."""

from html import escape
from typing import NamedTuple

WIDTH, TOP, ROW_HEIGHT, BAR_HEIGHT = 860, 44, 48, 16
LEFT, LONGEST = 280, 400
TEXT, OURS, PEER = "#767d87", "#2f81f7", "#8b949e"


class Pair(NamedTuple):
    title: str
    ratio: float
    ours: str
    peer: str


def _text(x, y, content, colour=TEXT, more=""):
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" {more}>{escape(content)}</text>'


def _bar(y, length, colour, label, label_colour):
    box = f'x="{LEFT}" y="{y}" width="{length:.1f}" height="{BAR_HEIGHT}"'
    caption = _text(LEFT + length + 8, y + 13, label, label_colour)
    return f'<rect {box} rx="2" fill="{colour}"/>{caption}'


def draw(pairs):
    unit = LONGEST / max(1, *(pair.ratio for pair in pairs))
    title = "simple-mcp (blue) and the fastest peer (grey). Longer is faster."
    parts = [f"<title>{title}</title>", _text(WIDTH / 2, 22, title, more='text-anchor="middle"')]
    for position, pair in enumerate(pairs):
        y = TOP + position * ROW_HEIGHT
        parts += [
            _text(LEFT - 12, y + 22, pair.title, more='text-anchor="end"'),
            _bar(y, pair.ratio * unit, OURS, f"{pair.ratio:.1f}× · {pair.ours}", OURS),
            _bar(y + BAR_HEIGHT + 2, unit, PEER, pair.peer, TEXT),
        ]
    height = TOP + len(pairs) * ROW_HEIGHT
    frame = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" role="img"'
    font = 'font-family="system-ui, sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>'
    return "\n".join([opening, *parts, "</svg>\n"])
