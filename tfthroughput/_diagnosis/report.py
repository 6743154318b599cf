"""The `Report`, and its file."""

import copy
import json
import math
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfthroughput._diagnosis import page, text

SCHEMA = 1
_MOST_BYTES = 16 << 20
REPORT_FILE = "report.json"

_NUMBER = (int, float, type(None))
_TEXT = (str, type(None))
_FLAG = (bool, type(None))
# A key that may be `None` may also be missing. A list holds any number of the one thing in it.
_FORMAT: dict[str, Any] = {
    "verdict": str,
    "steps": int,
    **dict.fromkeys(("summary", "next_step", "mode", "backend", "host"), _TEXT),
    **dict.fromkeys(("measured_steps", "step_ms", "expected_step_ms"), _NUMBER),
    **dict.fromkeys(("samples_per_second", "validation_s", "warmup_s", "wall_s"), _NUMBER),
    **dict.fromkeys(("data_wait_fraction", "compute_fraction"), _NUMBER),
    **dict.fromkeys(("callback_fraction", "overhead_fraction"), _NUMBER),
    **dict.fromkeys(("source_cpu_fraction", "source_memory_bytes", "batch_bytes"), _NUMBER),
    **dict.fromkeys(("on_accelerator", "asynchronous"), _FLAG),
    "gpus_unavailable": _TEXT,
    "reuse_hit_rate": _NUMBER,
    "expected_step_range_ms": (list, type(None)),
    "findings": [{"code": str, "message": str, "fix": str, "severity": _TEXT}],
    "hot_lines": [{"file": str, "line": int, "share": (int, float), "source": str}],
    "stages": [
        {
            "name": str,
            "file": _TEXT,
            "is_limiting": _FLAG,
            **dict.fromkeys(("line", "share", "ms_per_element", "parallelism"), _NUMBER),
        }
    ],
    "converter": {
        "strategy": str,
        "workers": int,
        "busy_fraction": _NUMBER,
        "quicker_calls": (list, tuple, type(None)),
    },
    "gpus": [
        {
            "name": str,
            "in_use": _FLAG,
            **dict.fromkeys(("index", "utilization_percent", "memory_used_bytes"), _NUMBER),
            **dict.fromkeys(("memory_total_bytes", "memory_in_use_bytes"), _NUMBER),
            **dict.fromkeys(("clock_mhz", "power_w", "temperature_c"), _NUMBER),
        }
    ],
    "timeline": [{"step": int, **dict.fromkeys(("step_ms", *page.PART_KEYS), _NUMBER)}],
}


class ReportError(ValueError):
    """A report cannot be read. The message is written for the user."""


def _checked(value: Any, form: Any, where: str) -> Any:
    """`value` with its missing keys filled in."""
    if isinstance(form, list) and isinstance(value, list | None):
        return [_checked(item or {}, form[0], f"{where}[]") for item in value or ()]
    if isinstance(form, dict) and value is None:
        return None
    if isinstance(form, dict) and isinstance(value, Mapping):
        known = {k: _checked(value.get(k), v, f"{where}.{k}".lstrip(".")) for k, v in form.items()}
        return {**copy.deepcopy(dict(value)), **known}
    finite = not isinstance(value, float) or math.isfinite(value)
    if isinstance(form, type | tuple) and isinstance(value, form) and finite:
        return value
    raise ReportError(f"it is damaged: `{where}` is {value!r:.60}")


class Report:
    """Where the time of a run went, and what to do about it.

    `print(report)` gives the text, and a notebook shows it with a chart. Its attributes are the
    keys of `to_dict()` and of `report.json`. What is unknown is `None`.

    ```python
    if monitor.report.verdict == "input-bound":
        print(monitor.report.hot_lines[0]["source"])
    ```

    Args:
        data: What `to_dict()` returned.

    Attributes:
        schema: The format, 1. Keys, verdicts and finding codes may be added within it.
        verdict, summary, next_step: The verdict, its sentence, and the advice.
        mode: `fit`, `evaluate`, `predict` or `watch`.
        backend, host: The framework, and the host among several.
        steps, measured_steps: All steps, and those that count in the figures.
        step_ms, samples_per_second: Means. A batch's samples are the first axis of its first array.
        data_wait_fraction, compute_fraction, callback_fraction, overhead_fraction: They add to 1.
        expected_step_ms, expected_step_range_ms: The step time after following the advice.
        validation_s, warmup_s, wall_s: Totals. The last is the whole run.
        findings: Each has `code`, `message`, `fix` and `severity`.
        hot_lines: Each has `file`, `line`, `share` and `source`.
        stages: Each `tf.data` call's `name`, `file`, `line`, own `ms_per_element`, `parallelism`,
            `share` of the time, and `is_limiting`. A call that a loop makes for many branches has
            one row.
        reuse_hit_rate: The share of samples that were reused after the first pass.
        source_cpu_fraction: The loader's CPU time, against I/O.
        source_memory_bytes, batch_bytes: The loader's memory, from 32 MiB, and a batch's.
        converter: Its `strategy`, `reason`, `plan_text`, `workers`, `busy_fraction` and
            `quicker_calls`. The strategy is `mapped` if only a `map_fn` or a function that `tune`
            moved is parallel, and `serial` if batches wait for a `map_fn` that is not.
        on_accelerator: Whether the model is off the CPU.
        asynchronous: Whether its device can run ahead of Python.
        gpus, gpus_unavailable: Each card's figures, as `GpuMonitor` lists them, or why none are.
        timeline: Up to 64 stretches of the run, each with its last `step` and its times.

    Raises:
        ReportError: If that is not a report, or is in a newer format.
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        schema = data.get("schema") if isinstance(data, Mapping) else None
        if type(schema) is not int or schema < 1:
            raise ReportError("it is not a tfthroughput report")
        if schema > SCHEMA:
            raise ReportError(
                f"it is in format {schema}, and this version reads up to format {SCHEMA}. "
                "Upgrade tfthroughput"
            )
        self._data: dict[str, Any] = _checked(data, _FORMAT, "")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads a `report.json`, given the file or its folder. Raises `ReportError`."""
        file = Path(path) / REPORT_FILE if os.path.isdir(path) else Path(path)
        try:
            with file.open("rb") as stream:
                content = stream.read(_MOST_BYTES + 1)
            if len(content) > _MOST_BYTES:
                raise ReportError(
                    f"it is over {_MOST_BYTES >> 20} MB, and a report takes a few kB. "
                    "Check that it is the file that the monitor wrote"
                )
            return cls(json.loads(content))
        except FileNotFoundError:
            why = "there is no such file. Train with ThroughputMonitor(log_dir=...) to write one"
        except OSError as error:
            why = error.strerror or str(error)
        except ReportError as error:
            why = str(error)
        except (ValueError, RecursionError):
            why = "it is cut off or damaged. Copy it again, or repeat the run"
        raise ReportError(f"Cannot read the report {file}: {why}.")

    def save(self, log_dir: str | os.PathLike[str]) -> Path:
        """Writes `report.json` in `log_dir`, whole or not at all, and returns its path."""
        file = Path(log_dir) / REPORT_FILE
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{REPORT_FILE}.{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps(self._data, indent=1) + "\n", encoding="utf-8")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        return file

    def to_dict(self) -> dict[str, Any]:
        """A copy of everything in the report, as plain JSON data. What is unknown is `None`."""
        return copy.deepcopy(self._data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._data:
            raise AttributeError(f"A report has no {name!r}; `to_dict()` shows what it has.")
        return copy.deepcopy(self._data[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._data]

    def __str__(self) -> str:
        return text.render(self._data)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.render(self._data)
