"""A report as one screen of plain text: verdict, evidence, next step."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tfthroughput._diagnosis import words
from tfthroughput._util.usercode import place

_WIDTH = 100
_HOT_LINES = 3
_STAGES = 3
_LEAST_STAGE_SHARE = 0.05
_CARDS = 2
_FINDINGS = 4
_NOTES = 2
_STRATEGIES = {
    "rewritten": "the loop's iterations are spread over",
    "indexed": "the source's items are spread over",
    "sharded": "the shards are spread over",
    "mapped": "only the mapped function is spread over",
    "serial": "the loading runs in one piece, with",
}

Data = Mapping[str, Any]


def headline(report: Data) -> list[str]:
    """The verdict. A GPU that goes unused comes before it."""
    unused = [f["message"] for f in report["findings"] if f["code"] == "gpu-not-used"]
    return [*unused, report["summary"] or report["verdict"]]


def other_findings(report: Data) -> list[tuple[str, str]]:
    """The code and the text of each finding, less what the headline and next step say."""
    return [
        (
            f["code"],
            f["message"] if f["fix"] == report["next_step"] else f"{f['message']} {f['fix']}",
        )
        for f in report["findings"]
        if f["code"] != "gpu-not-used"
    ]


def slow_stages(report: Data) -> Iterator[str]:
    """The stages that take most of a pipeline's time, in order, if one of them limits the run."""
    if report["converter"] or not any(stage["is_limiting"] for stage in report["stages"]):
        return
    largest = sorted(report["stages"], key=lambda stage: -(stage["share"] or 0))[:_STAGES]
    for stage in report["stages"]:
        if stage in largest and (stage["share"] or 0) >= _LEAST_STAGE_SHARE:
            parts = [stage["name"]]
            if stage["file"] and stage["line"]:
                parts[0] += f" at {place(stage['file'], stage['line'])}"
            if (ms := stage["ms_per_element"]) is not None:
                parts.append(f"{words.duration(ms / 1000)} an element")
            if stage["parallelism"]:
                parts.append(f"{stage['parallelism']} at a time")
            yield f"{stage['share']:.0%} of the pipeline: {', '.join(parts)}."


def describe_card(card: Data) -> str:
    """One card's figures. Those that everyone looks for are named even when they are missing."""
    busy, held = card["utilization_percent"], card["memory_used_bytes"]
    parts = ["utilisation not available" if busy is None else f"{busy:.0f}% busy"]
    if held is None:
        parts.append("memory not available")
    else:
        total = card["memory_total_bytes"]
        parts.append(f"{words.size(held)}{f' of {words.size(total)}' if total else ''} reserved")
    if card["memory_in_use_bytes"] is not None:
        parts.append(f"{words.size(card['memory_in_use_bytes'])} in use")
    for key, unit in (("clock_mhz", "MHz"), ("power_w", "W"), ("temperature_c", "C")):
        if card[key] is not None:
            parts.append(f"{card[key]:.0f} {unit}")
    return f"GPU {card['index'] or 0} ({card['name']}): {', '.join(parts)}."


def _source(report: Data) -> Iterator[str]:
    if (cpu := report["source_cpu_fraction"]) is not None:
        yield f"The loader's time is {cpu:.0%} CPU and {1 - cpu:.0%} I/O or other waiting."
    if memory := report["source_memory_bytes"]:
        batch = report["batch_bytes"]
        yield (
            f"It takes {words.size(memory)} of memory"
            f"{f' to make a batch of {words.size(batch)}' if batch else ''}."
        )


def _figures(report: Data) -> Iterator[str]:
    rate = report["samples_per_second"]
    steps = words.counted(report["steps"], "step")
    yield f"{rate:,.{0 if rate >= 10 else 2}f} samples/s over {steps}." if rate else f"{steps}."
    if report["validation_s"]:
        yield f"Validation {words.duration(report['validation_s'])}."
    if report["warmup_s"]:
        yield f"Warm-up {words.duration(report['warmup_s'])}."


def evidence(report: Data) -> Iterator[str]:
    """The sentences between the hot lines and the findings."""
    yield from slow_stages(report)
    if source := " ".join(_source(report)):
        yield source
    names = ("data_wait", "compute", "callback", "overhead")
    if None not in (shares := [report[f"{name}_fraction"] for name in names]):
        yield "Data wait {:.0%}, compute {:.0%}, callbacks {:.0%}, overhead {:.0%}.".format(*shares)
    yield " ".join(_figures(report))
    if converter := report["converter"]:
        busy = converter["busy_fraction"]
        workers = words.counted(converter["workers"], "worker")
        how = _STRATEGIES.get(converter["strategy"], f"{converter['strategy']},")
        yield (
            f"to_tf_dataset: {how} {workers}"
            f"{'' if busy is None else f', busy {busy:.0%} of the time'}."
        )
        if calls := ", ".join(map(str, converter["quicker_calls"] or ())):
            yield f"Replaced by quicker calls with the same bytes: {calls}."
    if (rate := report["reuse_hit_rate"]) is not None:
        yield f"Reuse hit rate {rate:.0%}, after the first pass over the data."
    cards = [card for card in report["gpus"] if card["in_use"] is not False] or report["gpus"]
    yield from map(describe_card, cards[:_CARDS])
    if len(cards) > _CARDS:
        yield f"{words.counted(len(cards) - _CARDS, 'more GPU')} in the full report."
    if report["on_accelerator"] and report["verdict"] == "input-bound":
        yield "The GPU works, and the model is on it. It is idle for want of data."
    said = any(finding["code"] in ("no-gpu", "gpu-not-used") for finding in report["findings"])
    if report["gpus_unavailable"] and not said:
        yield f"GPU figures are not available: {report['gpus_unavailable']}."
    if report["asynchronous"] and report["mode"] == "watch":
        yield (
            "The device is asynchronous: it can still be working when the loop's body returns. "
            "Fetching that overlaps its work is counted as compute."
        )


def _wrapped(sentence: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        words.printable(sentence),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def render(report: Data) -> str:
    lines = [line for sentence in headline(report) for line in _wrapped(sentence)]
    hot = report["hot_lines"][:_HOT_LINES]
    places = [place(line["file"], line["line"]) for line in hot]
    for line, where in zip(hot, places, strict=True):
        row = f" {line['share']:4.0%}  {where:{max(map(len, places))}}  {line['source']}".rstrip()
        lines.append(words.printable(row if len(row) <= _WIDTH else f"{row[: _WIDTH - 3]}..."))
    for sentence in evidence(report):
        lines += _wrapped(sentence, "  ")
    findings = other_findings(report)
    notes = {f["code"] for f in report["findings"] if f["severity"] == "note"}
    shown = min(_FINDINGS, _NOTES + sum(code not in notes for code, _ in findings))
    for code, sentence in findings[:shown]:  # The problems come first.
        lines += _wrapped(f"[{code}] {sentence}", "  ")
    if rest := findings[shown:]:
        lines += _wrapped(f"Also in the full report: {', '.join(code for code, _ in rest)}.", "  ")
    if report["next_step"]:
        lines += _wrapped(f"Next: {report['next_step']}")
    return "\n".join(lines)
