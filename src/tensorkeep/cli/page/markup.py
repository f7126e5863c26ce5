"""Turns text and pictures into HTML."""

from __future__ import annotations

import base64
import html

from tensorkeep.errors import printable

OPENING = '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'


def text(value: object) -> str:
    """Returns what shows a value as it is, in an element or an attribute. Control characters are spelled."""
    return html.escape(printable(str(value)))


def id_of(title: str) -> str:
    """Returns what links to a section name it by."""
    return title.split()[0].lower()


def heading(title: str) -> str:
    """Returns the heading of a section."""
    return f'<h2 id="{id_of(title)}">{title}</h2>'


def note(sentences: str) -> str:
    """Returns a paragraph that explains a figure."""
    return f'<p class="note">{text(sentences)}</p>'


def picture(data: bytes, kind: str, description: str) -> str:
    """Returns an image that holds its own bytes. `kind` is "png" or "svg+xml"."""
    return f'<img alt="{text(description)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


def legend(entries: list[tuple[str, str, str]]) -> str:
    """Returns a legend, from the colour, the sign and the meaning of each entry."""
    signs = (f'<span><b style="color:{colour}">{sign}</b> {words}</span>' for colour, sign, words in entries)
    return f'<p class="legend">{" ".join(signs)}</p>'
