"""Write docs/images/live-tree.svg: the screen of a real run, half way through. Needs tmux."""

import io
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from html import escape
from pathlib import Path

from rich.console import Console
from rich.text import Text

IMAGE = Path(__file__).parent.parent / "docs" / "images" / "live-tree.svg"
COLUMNS, ROWS, FILES = 92, 27, 40_000
COMMAND = "run words.py docs -o words.csv -j 3 --leaf-size 40"
JOB = """\
import time
from collections import Counter
from mrtree import Job, reducers

def words(file):
    time.sleep(0.002)  # the files are tiny, and the picture needs a moment
    return Counter(file.text.split())

job = Job(mapper=words, reducer=reducers.sum)
"""

CELL, LINE, MARGIN, TOP = 8.4, 19, 20, 44
INK, FAINT, BACKGROUND = "#dde3ec", "#76839a", "#151a23"
COLOURS = {1: "#f47174", 2: "#62c98d", 3: "#e5c07b", 5: "#c392f0", 6: "#56c2e6"}
# Lines are drawn, not typed, so that they join in any font. Each is a path in a cell whose centre is 0,0.
_X, _Y = CELL / 2, LINE / 2
STROKES = {
    "━": (f"m{-_X},0h{CELL}", 4),
    "╸": (f"m{-_X},0h{_X}", 4),
    "─": (f"m{-_X},0h{CELL}", 1),
    "│": (f"m0,{-_Y}v{LINE}", 1),
    "├": (f"h{_X}m{-_X},{-_Y}v{LINE}", 1),
    "└": (f"m0,{-_Y}v{_Y}h{_X}", 1),
}


def make_inputs(folder: Path) -> None:
    rng = random.Random(1)
    words = [f"word{number}" for number in range(500)]
    for number in range(FILES):
        path = folder / "docs" / str(2016 + number * 10 // FILES) / f"memo-{number:05}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(rng.choices(words, k=40)))
    (folder / "docs/2018/menu.txt").write_bytes("Today: soup, then crème brûlée".encode("cp1252"))
    (folder / "words.py").write_text(JOB)


def capture(folder: Path) -> str:
    def tmux(*words: str) -> str:
        command = ["tmux", "-u", "-f", "/dev/null", "-S", str(folder / "tmux"), *words]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, encoding="utf-8").stdout

    mrtree = f"env -u NO_COLOR MRTREE_STATE_DIR=state {shlex.quote(sys.executable)} -m mrtree"
    script = f"echo '$ mrtree {COMMAND}'; {mrtree} {COMMAND}"
    tmux("new-session", "-d", "-x", str(COLUMNS), "-y", str(ROWS), script)
    while not re.search(r" [6-9]\d%", screen := tmux("capture-pane", "-p", "-e")):
        time.sleep(0.2)
    tmux("kill-server")
    return screen.rstrip()


def svg(screen: str) -> str:
    console = Console(file=io.StringIO())
    lines = Text.from_ansi(screen).split()
    shapes = []
    for row, line in enumerate(lines):
        column, y = 0, TOP + (row + 0.5) * LINE
        for text, style, _ in line.render(console):
            ink = FAINT if style and style.dim else INK
            colour = COLOURS.get(style.color.number, ink) if style and style.color else ink
            weight = ' font-weight="bold"' if style and style.bold else ""
            for run in re.finditer(r"([━─])\1*|[^ -~]|[!-~]+", text):
                centres = [MARGIN + (column + at + 0.5) * CELL for at in range(*run.span())]
                if stroke := STROKES.get(run[0][0]):
                    path = "".join(f"M{x:.1f},{y}{stroke[0]}" for x in centres)
                    shapes.append(f'<path d="{path}" stroke="{colour}" stroke-width="{stroke[1]}"/>')
                else:
                    xs = " ".join(f"{x - _X:.1f}" for x in centres)
                    shapes.append(
                        f'<text x="{xs}" y="{y + 5}" fill="{colour}"{weight}>{escape(run[0])}</text>'
                    )
            column += len(text)
    width, height = round(COLUMNS * CELL + 2 * MARGIN), TOP + len(lines) * LINE + MARGIN
    font = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{font}" font-size="14" fill="none">',
            "<title>mrtree's live tree, part of the way through 40,000 files</title>",
            f'<rect width="{width}" height="{height}" rx="10" fill="{BACKGROUND}"/>',
            *(f'<circle cx="{MARGIN + 6 + 20 * n}" cy="22" r="6" fill="#394356"/>' for n in range(3)),
            *shapes,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        make_inputs(Path(scratch))
        IMAGE.write_text(svg(capture(Path(scratch))), encoding="utf-8")
