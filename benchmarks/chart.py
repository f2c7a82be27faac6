"""The races as one SVG picture: a group of bars for each, on one scale, with the baseline at 1."""

from collections.abc import Iterable, Iterator
from html import escape
from statistics import median

from benchmarks.results import MB, Entry, Result

WIDTH, MARGIN, LEFT, ROW = 760, 24, 132, 21
LONGEST = 440  # of a bar, which leaves room for its label
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.page { fill: #fff } .bold { font-weight: 600 } .note { fill: #656d76 }
.ours { fill: #1a7f5a } .peer { fill: #c3cad2 } .mark { stroke: #656d76; stroke-dasharray: 2 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .note { fill: #9198a1 }
  .ours { fill: #3fb98a } .peer { fill: #484f58 }
}
"""


def chart(results: Iterable[Result], machine: str) -> str:
    races = [result for result in results if result.entries]
    unit = LONGEST / max((entry.ratio for race in races for entry in race.entries), default=1)
    heading = "Time as a multiple of the first row's, with peak memory. Shorter is better."
    parts = [_text(MARGIN, 32, heading, "bold"), _text(MARGIN, 51, machine, "note")]
    y = 62
    for race in races:
        parts.append(_text(MARGIN, y + 24, race.title, "bold"))
        y += 34
        for entry in race.entries:
            parts += _bar(entry, y, unit)
            y += ROW
    height = y + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{escape(heading)}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="page" width="{WIDTH}" height="{height}" rx="8"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _bar(entry: Entry, y: int, unit: float) -> Iterator[str]:
    ours = entry.name.startswith("mrtree")
    length, weight = entry.ratio * unit, "bold" if ours else ""
    yield _text(LEFT - 10, y + 13, entry.name, weight, anchor="end")
    colour = "ours" if ours else "peer"
    yield f'<rect class="{colour}" x="{LEFT}" y="{y + 1}" width="{length:.1f}" height="15" rx="2"/>'
    yield f'<path class="mark" d="M{LEFT + unit:.1f} {y - 2}v{ROW}"/>'
    x = LEFT + max(length, unit) + 8
    yield _text(x, y + 13, f"{entry.ratio:.2f}", weight)
    memory = "" if entry.memory is None else f", {entry.memory / MB:,.0f} MB"
    yield _text(x + 42, y + 13, f"{median(entry.seconds):.1f} s{memory}", "note")


def _text(x: float, y: float, text: str, style: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(text)}</text>'
