"""A report as HTML for a notebook: no script, no network, and the page's own text colour."""

from html import escape

from tfthroughput._diagnosis import text, words
from tfthroughput._diagnosis.text import Data

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_PARTS = {
    "compute": ("compute", "#0072B2"),
    "data_wait": ("data wait", "#E69F00"),
    "callback": ("callbacks", "#CC79A7"),
    "overhead": ("overhead", "#999999"),
}
PART_KEYS = tuple(f"{name}_ms" for name in _PARTS)
_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 10, 560, 130


def _label(x: float, y: float, anchor: str, content: str) -> str:
    return (
        f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="12" fill="currentColor">'
        f"{content}</text>"
    )


def _chart(report: Data) -> str:
    """Step time over the run, stacked by its parts."""
    points = [point for point in report["timeline"] if point["step_ms"]]
    if not points:
        return ""
    top_ms, width = max(point["step_ms"] for point in points), _WIDTH / len(points)
    marks = []
    for n, point in enumerate(points):
        parts = [(name, colour, point[f"{key}_ms"]) for key, (name, colour) in _PARTS.items()]
        known = [part for part in parts if part[2]] or [("step", "#999999", point["step_ms"])]
        y = float(_TOP + _HEIGHT)
        for name, colour, ms in known:
            height = _HEIGHT * ms / top_ms
            y -= height
            marks.append(
                f'<rect x="{_LEFT + n * width:.1f}" y="{y:.1f}" width="{width * 0.92:.1f}" '
                f'height="{height:.1f}" fill="{colour}"><title>Step {point["step"]}: {name} '
                f"{words.duration(ms / 1000)}</title></rect>"
            )
    bottom = _TOP + _HEIGHT
    marks += [
        _label(_LEFT - 6, _TOP + 8, "end", words.duration(top_ms / 1000)),
        _label(_LEFT - 6, bottom, "end", "0"),
        _label(_LEFT, bottom + 16, "start", f"step {points[0]['step']}"),
        _label(_LEFT + _WIDTH, bottom + 16, "end", f"step {points[-1]['step']}"),
    ]
    legend = " ".join(
        f'<span style="margin-right:1em"><span style="color:{colour}">&#9632;</span> {name}</span>'
        for key, (name, colour) in _PARTS.items()
        if report[f"{key}_fraction"] is not None
    )
    return (
        f'<svg role="img" aria-label="Step time over the run" width="{_LEFT + _WIDTH}" '
        f'viewBox="0 0 {_LEFT + _WIDTH} {bottom + 22}" style="max-width:100%">'
        f"{''.join(marks)}</svg>"
        f'<div style="margin:0 0 .6em {_LEFT}px">{legend}</div>'
    )


def _hot_lines(report: Data) -> str:
    cell = '<td style="text-align:left;padding:.1em 1em .1em 0"'
    rows = "".join(
        f'<tr>{cell}>{line["share"]:.0%}</td>{cell} title="{escape(line["file"])}">'
        f"{escape(text.place(line['file'], line['line']))}</td>"
        f"{cell}><code>{escape(line['source'])}</code></td></tr>"
        for line in report["hot_lines"]
    )
    return f'<table style="margin:0 0 .6em">{rows}</table>' if rows else ""


def render(report: Data) -> str:
    blocks = [f"<p><strong>{escape(line)}</strong></p>" for line in text.headline(report)]
    blocks += [_chart(report), _hot_lines(report)]
    blocks += [f"<div>{escape(sentence)}</div>" for sentence in text.evidence(report)]
    blocks += [
        f"<p><code>{escape(code)}</code> {escape(sentence)}</p>"
        for code, sentence in text.other_findings(report)
    ]
    if report["next_step"]:
        blocks.append(f"<p><strong>Next:</strong> {escape(report['next_step'])}</p>")
    # The classes keep a notebook from reading dollar signs in source lines as mathematics.
    classes = "tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="max-width:52em">{"".join(blocks)}</div>'
