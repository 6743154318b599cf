"""Picks the strategy for a source, and explains it."""

import html
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CodeType

from tfthroughput._data.serial_reason import codes_of, located
from tfthroughput._rewrite.build import Compiler, Rewrite, rewrite
from tfthroughput._rewrite.text import USE_MAP_FN, Refusal, Text
from tfthroughput._speculate.chunks import allowing_chunks
from tfthroughput._state.code import ON_DISK
from tfthroughput._state.kinds import package_of
from tfthroughput._state.source import Source
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import logger
from tfthroughput._util.notices import printable
from tfthroughput._util.usercode import short_name

_REASONS = {
    "indexed": "It has a length and an index, so workers build different batches.",
    "sharded": "Workers read different shards, which are mixed in a fixed order.",
    "rewritten": "Every worker follows the loop's cursor, and loads only its own share.",
}
_ROLES = {
    "cursor": "runs in every process",
    "payload": "runs in one worker for each loop iteration",
    "tail": "runs once, in order",
}
_COLOURS = {"cursor": "#0072b233", "payload": "#e69f0044", "tail": "#88888833"}


@dataclass(frozen=True)
class Plan:
    """How `Loader` and `to_tf_dataset` run a source. Print it to see the split loop.

    Attributes:
        strategy: `"indexed"`, `"sharded"`, `"rewritten"` or `"serial"`.
        reason: Why. For `"serial"`, it has the line in the way and the edit that removes it.
    """

    strategy: str
    reason: str
    _listing: tuple[tuple[str, str, int, str], ...] = field(default=(), repr=False)
    _notes: str = field(default="", repr=False)

    def _legend(self) -> str:
        used = {role for role, *_ in self._listing}
        return "; ".join(f"{role}: {meaning}" for role, meaning in _ROLES.items() if role in used)

    def __str__(self) -> str:
        lines, previous = [f"Strategy: {self.strategy}. {self.reason}"], ("", 0)
        for role, file, number, text in self._listing:
            if previous != (file, number - 1):
                lines += ["", short_name(file)]
            lines.append(f"  {role:8}{number:5}  {text}".rstrip())
            previous = file, number
        lines += ["", self._legend()] * bool(self._listing) + ["", self._notes] * bool(self._notes)
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<div style="background:{_COLOURS.get(role, "none")}">'
            f"{html.escape(printable(f'{role:8}{number:5}  {text}'))}</div>"
            for role, _, number, text in self._listing
        )
        notes = f'<pre style="white-space:pre-wrap">{html.escape(printable(self._notes))}</pre>'
        return (
            f"<div><b>Strategy: {self.strategy}</b>"
            f'<p style="white-space:pre-wrap">{html.escape(printable(self.reason))}</p>'
            f"<pre>{rows}</pre><small>{self._legend()}</small>{notes * bool(self._notes)}</div>"
        )


def serial_reason(outcome: str, refusal: Refusal, codes: Sequence[CodeType]) -> str:
    """`outcome` and its cause, the line of `codes` that is in the way, and the edit to make."""
    refusal = located(refusal, codes)
    reason = f"{outcome}, because {refusal.why}."
    if refusal.file and refusal.line:
        text = linecache.getline(refusal.file, refusal.line).strip()
        reason += f"\n  {short_name(refusal.file)}:{refusal.line}  {text}"
    return f"{reason}\nTo run it in parallel: {refusal.fix}"


def serial_plan(refusal: Refusal, source: Source) -> Plan:
    return Plan("serial", serial_reason("The source runs in one piece", refusal, codes_of(source)))


def choose(
    source: Source, walk: Walk, compile_body: Compiler = Text.compile
) -> tuple[Plan, Rewrite | None]:
    """The plan for a source that can be copied to other processes."""
    if source.kind == "sharded":
        return Plan("sharded", _REASONS["sharded"]), None
    if any(package_of(v) == "torch" and type(v).__name__ == "DataLoader" for v in walk.objects):
        why = "a PyTorch DataLoader keeps its place in ways that cannot be followed"
        fix = (
            "Pass its dataset instead, as in `to_tf_dataset(loader.dataset, batch_size=32)`, or "
            "give the DataLoader `num_workers`."
        )
        return serial_plan(Refusal(why, fix), source), None
    try:
        root = (source.function or source.loop).__code__
        has_arrays_on_disk = not ON_DISK.isdisjoint(walk.libraries)
        split = rewrite(walk.functions, walk.indexables, root, compile_body, has_arrays_on_disk)
    except Refusal as refusal:
        return serial_plan(refusal, source), None
    except Exception as error:  # Whatever trips the analysis, the source can still run.
        logger.debug("Could not analyse the source", exc_info=True)
        why = f"its code could not be analysed ({error!r})"
        return serial_plan(Refusal(why, f"Simplify the loop, or {USE_MAP_FN}"), source), None
    split = replace(split, lasting_attributes=split.lasting_attributes | source.hook_names)
    strategy = "indexed" if source.kind == "indexed" else "rewritten"
    return Plan(strategy, _REASONS[strategy], split.listing), allowing_chunks(split)
