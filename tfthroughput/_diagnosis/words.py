"""Figures and users' text as they appear in a sentence."""

from tfthroughput._diagnosis.measurements import Shapes


def duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.0f} s"
    ms = seconds * 1000
    return f"{ms:.{0 if ms >= 9.95 else 2 if 0 < ms < 0.1 else 1}f} ms"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{0 if count >= 10 * scale else 1}f} {unit}"
    return f"{count:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"


def shapes(batch: Shapes) -> str:
    return " ".join(str(shape) for shape in batch[:3]) + (" ..." if len(batch) > 3 else "")


def printable(text: str) -> str:
    """`text` without the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
