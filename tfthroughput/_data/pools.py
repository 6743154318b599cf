"""The worker pools of the source's stage, or of `map_fn`'s."""

import threading
from collections.abc import Callable

from tfthroughput._core.stage import StageStats
from tfthroughput._data.options import Options
from tfthroughput._exec.autotuner import Autotuner
from tfthroughput._exec.executor import Executor
from tfthroughput._exec.file_use import FileUse
from tfthroughput._exec.local import ThreadExecutor
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.process import ProcessExecutor
from tfthroughput._speculate.audit import Audit
from tfthroughput._speculate.job import JOB_MODULES
from tfthroughput._speculate.removals import REMOVE_LATER

_BLOCKS_IN_TRANSIT = 7  # Between a worker and the training step, apart from the prefetch buffer.
_REMOVES = "it deletes or moves `{}`, which cannot be done twice"


class Pools:
    """The worker pools of one stage.

    Attributes:
        workers: For the parallel work, on this machine or on Ray.
        leaders: For the processes that run a source in order, always on this machine.
        local: `workers` if they are on this machine, and else `leaders`.
        threads: For the user's own objects.
        audit: Checks a share of the workers' results.
        lock: Held during each call on the user's own objects.
    """

    def __init__(self, options: Options) -> None:
        self.stats, self.lock = StageStats(), threading.RLock()
        self.autotuner = Autotuner(options.workers, self.stats)
        executor: Executor = (processes := ProcessExecutor())
        if options.workers != 0:
            processes.warm_up(JOB_MODULES)
        if options.executor == "ray":
            from tfthroughput._exec.ray import RayExecutor

            executor = RayExecutor()
        most_lent = options.prefetch + _BLOCKS_IN_TRANSIT
        self.workers = WorkerPool(executor, self.stats, most_lent)
        self.leaders = WorkerPool(processes, self.stats, most_lent)
        self.local = self.workers if executor is processes else self.leaders
        self.audit = Audit(processes)
        self.thread_executor = ThreadExecutor()
        self.threads = WorkerPool(self.thread_executor, self.stats)

    def report_to(self, files: FileUse, stay_in_process: Callable[[str, str], None]) -> None:
        """Has the workers' use of files noted. `stay_in_process` takes a reason and a remedy."""
        for pool in (self.workers, self.leaders):
            pool.files = files
            pool.on_removal = lambda name: stay_in_process(_REMOVES.format(name), REMOVE_LATER)

    def close(self) -> None:
        for pool in (self.workers, self.leaders, self.threads):
            pool.close()
