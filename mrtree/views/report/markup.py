"""The report's HTML building blocks. Every argument that is not called `content` is escaped here."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mrtree.text import printable_lines


def escaped(text: str) -> str:
    return html.escape(printable_lines(text))


def paragraph(text: str | None, style: str = "") -> str:
    return f'<p class="{style}">{escaped(text)}</p>' if text else ""


def preformatted(text: str | None) -> str:
    return f"<pre>{escaped(text.rstrip())}</pre>" if text else ""


def section(title: str, about: str, content: str, style: str = "") -> str:
    return f'<section class="{style}"><h2>{escaped(title)}</h2>{paragraph(about)}{content}</section>'


def definitions(values: Mapping[str, str | None], style: str) -> str:
    """Return names and their values, leaving out the empty ones."""
    pairs = (
        f"<div><dt>{escaped(name)}</dt><dd>{escaped(it)}</dd></div>" for name, it in values.items() if it
    )
    return f'<dl class="{style}">{"".join(pairs)}</dl>'


def command(purpose: str, words: str) -> str:
    """Return a shell command with a button that copies it."""
    button = f'<button type="button" aria-label="Copy the command: {escaped(purpose)}">Copy</button>'
    return f'<div class="command"><span>{escaped(purpose)}</span><code>{escaped(words)}</code>{button}</div>'


def chart(attribute: str, label: str, legend: Mapping[str, str]) -> str:
    """Return a canvas that takes the keyboard, the line that describes its selection, and its legend."""
    keys = (f'<span><i class="{style}"></i>{escaped(meaning)}</span>' for style, meaning in legend.items())
    return (
        f'<canvas {attribute} tabindex="0" role="application" aria-label="{escaped(label)}"></canvas>'
        f'<p class="selection" aria-live="polite"></p><div class="legend">{"".join(keys)}</div>'
    )


def table(
    label: str,
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    numeric: Sequence[bool],
    bars: Sequence[Any] = (),
) -> str:
    """Return a table that scrolls sideways if it must. `bars` gives each row a number to draw."""
    sizes = [float(abs(it)) if abs(it) < 1e300 else 0 for it in bars]
    largest = max(sizes, default=0)

    def cells(tag: str, texts: Sequence[str]) -> str:
        styles = (' class="number"' * is_number for is_number in numeric)
        return "".join(
            f"<{tag}{style}>{escaped(it)}</{tag}>" for it, style in zip(texts, styles, strict=True)
        )

    def bar(row: int) -> str:
        return (
            f'<td class="bar"><i style="width:{100 * sizes[row] / largest:.1f}%"></i></td>' if largest else ""
        )

    body = "".join(f"<tr>{cells('td', row)}{bar(number)}</tr>" for number, row in enumerate(rows))
    head = cells("th", header) + '<td class="bar"></td>' * bool(largest)
    return (
        f'<div class="scroll" tabindex="0" role="group" aria-label="{escaped(label)}">'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )
