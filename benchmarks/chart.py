"""Draws the README's chart: bars for the medians of one run, a panel for each figure."""

from statistics import median

_WIDTH, _LABELS, _ROW = 290, 84, 24
_STYLE = 'font-family="sans-serif" font-size="12" fill="#222"'


def chart(title: str, seconds: dict[str, dict[str, list[float]]], names: list[str]) -> str:
    """The first of `names` stands out."""
    parts = [f'<text x="10" y="22" font-size="14" font-weight="bold">{title}</text>']
    for panel, (figure, by_name) in enumerate(seconds.items()):
        left, times = 10 + panel * _WIDTH, [1000 * median(by_name[name]) for name in names]
        parts.append(f'<text x="{left}" y="50" font-weight="bold">{figure.capitalize()}</text>')
        for row, (name, time) in enumerate(zip(names, times, strict=True)):
            top, start = 60 + row * _ROW, left + _LABELS
            length, colour = (_WIDTH - _LABELS - 70) * time / max(times), "#aab" if row else "#1668c1"
            parts += [
                f'<text x="{left}" y="{top + 13}">{name}</text>',
                f'<rect x="{start}" y="{top}" width="{length:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{start + length + 5:.0f}" y="{top + 13}">{time:.0f} ms</text>',
            ]
    size = f'width="{10 + _WIDTH * len(seconds)}" height="{66 + _ROW * len(names)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_STYLE}>'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
