"""What reuse has done so far. Each process keeps small files up to date, and any other reads them.

That takes no lock, and loses nothing when a worker is stopped.
"""

import dataclasses
import io
import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from tfthroughput._util.log import tolerating

PROBLEMS_FILE = "problems"  # It exists while some problem has not been read.
_SUMMED = ("hits", "misses", "first_misses", "checks", "first_sights", "refused", "saved_s")


@dataclass
class Counts:
    """The record of some lines that are worth reusing.

    Attributes:
        hits: Executions that were skipped.
        misses: Executions that ran, spot checks included, once their inputs had begun to repeat.
        first_misses: Those before that, which is to say in the first pass over the data.
        first_sights: Executions whose result is only kept if its inputs come up again.
        refused: Results that did not fit in the budget.
        saved_s: The seconds that the hits had taken when they were stored.
        sample_s: The seconds that the latest result took.
        sample_bytes: Its size.
        problem: Why reuse has stopped, if the user should know.
    """

    file: str = ""
    lines: list[int] = dataclasses.field(default_factory=list)
    hits: int = 0
    misses: int = 0
    first_misses: int = 0
    checks: int = 0
    first_sights: int = 0
    refused: int = 0
    saved_s: float = 0.0
    sample_s: float = 0.0
    sample_bytes: int = 0
    problem: str = ""


class Counter:
    """Publishes one process's `counts` for the site of this name."""

    def __init__(self, folder: Path, site: str) -> None:
        self.counts = Counts()
        self._folder, self._site = folder, site
        self._file: io.FileIO | None = None
        self._length = 0

    def publish(self) -> None:
        data = json.dumps(vars(self.counts)).encode().ljust(self._length)
        with tolerating("write the counts of reuse", OSError):
            if self._file is None:
                self._file = io.FileIO(self._folder / f"{self._site}.{uuid.uuid4().hex}.json", "w")
            self._file.seek(0)
            self._length = self._file.write(data)
            if self.counts.problem:
                (self._folder / PROBLEMS_FILE).touch()

    def close(self) -> None:
        if self._file:
            self._file.close()


def read_counts(folder: Path, site: str = "*") -> list[Counts]:
    """The counts of all processes, added up for each site."""
    totals: dict[str, Counts] = {}
    for path in sorted(folder.glob(f"{site}.*.json")):
        with tolerating("read counts that are being written", OSError, ValueError):
            counts = Counts(**json.loads(path.read_bytes()))
            total = totals.setdefault(path.name.partition(".")[0], counts)
            if total is not counts:
                for name in _SUMMED:
                    setattr(total, name, getattr(total, name) + getattr(counts, name))
                total.sample_s = min(total.sample_s, counts.sample_s)
                total.problem = total.problem or counts.problem
    return sorted(totals.values(), key=lambda counts: (counts.file, counts.lines))
