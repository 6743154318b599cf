"""Puts a report's next step in the terms of `run` and `%throughput`, which need no edit."""

import re
from typing import Any

from tfthroughput.cli.fix import Fixer

_WRAP = re.compile(r"Wrap the [\w ]+ in (to_tf_dataset|tfthroughput\.tune)\(\)")


def without_an_edit(report: Any, fixer: Fixer | None, command: str, was_read: bool) -> str | None:
    """Returns how to take the next step of a `fit`'s report, if an option can.

    Args:
        fixer: The one that was given that `fit`'s data, if any.
        command: What the user types, with `{}` for the options.
        was_read: Whether that data was a generator that had been read from, which `--fix` leaves.
    """
    step = (report.next_step or "") if report.mode == "fit" else ""
    wraps, reuses = bool(_WRAP.search(step)), "reuse=True" in step
    if fixer and wraps:
        return " ".join(fixer.refusals) or None
    if wraps or (reuses and fixer and fixer.has_replaced and not fixer.reuse):
        options = "--fix --reuse" if reuses else "--fix"
        if was_read:
            return (
                "the generator had been read from before fit(). Give fit() a new one, and then "
                f"run {command.format(options)}."
            )
        return f"to do that with no edit, run {command.format(options)}."
    return None
