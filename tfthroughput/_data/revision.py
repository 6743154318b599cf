"""Makes an unfinished epoch follow what the user has changed in its source.

What has been read ahead is dropped, so the very next batch shows the change. A source whose place
is in its attributes starts again from the user's objects. A generator's place is in its frame, so
its copy is run up to there again, and changed there. If that has been taking too much of the time,
the running copies take the change instead, after what they have read ahead.
"""

import time
from dataclasses import replace

from tfthroughput._data.pipeline import Epoch, Pipeline
from tfthroughput._speculate.steering import TimedEdit
from tfthroughput._state.patch import Budget

_SHARE, _CREDIT_S = 0.1, 5.0
_RESTART_S = 0.1
_UNSEEN = (
    "`{}` was changed while the source was running. Workers have copies, and see this change "
    "only from the next epoch, which an endless source never reaches. To have it seen at once, "
    "pass `workers=0`."
)
_SLOW = (
    "`{}` was changed while the source was running, so its epoch has to be loaded again up to "
    "there, each time. To be spared that, pass `workers=0`."
)


class Reviser:
    """Revises the epochs of one loader."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._budget = pipeline, Budget(_SHARE, _CREDIT_S)

    def revised(self, epoch: Epoch, is_between_epochs: bool) -> Epoch:
        """Returns `epoch`, or another that takes its place. Nothing of it may be on its way.

        Args:
            is_between_epochs: Whether a loop or one of Keras's epochs has just ended.
        """
        pipeline, run, position = self._pipeline, epoch.source.run, epoch.output.get_state()
        runner = pipeline.runner
        if run.mirror is None or (edit := run.mirror.take_edit()) is None:
            return epoch
        element = run.lead + position * pipeline.batch_size
        if not element:
            epoch.output.close()
            return pipeline.open(epoch.number, run.span)
        can_restart = pipeline.is_in_step and runner.stands_in_objects and run.mirror.is_exact
        replay_s = 0.0 if can_restart or epoch.source.can_jump else time.monotonic() - run.began_at
        is_affordable = self._budget.allows(_RESTART_S + replay_s)
        if can_restart and (is_affordable or is_between_epochs or edit.moves_source):
            self._budget.spend(_RESTART_S)
            epoch.output.close()
            return pipeline.open(epoch.number, replace(run.span, first=run.span.first + element))
        if edit.patch is None or runner.source.kind == "sharded" or pipeline.options.cache:
            runner.notify_once(_UNSEEN.format(edit.name))
            return epoch
        timed = TimedEdit(len(run.edits), edit.name, edit.patch)
        can_replay = pipeline.is_in_step and not pipeline.files.has_removed
        if can_replay and (is_affordable or edit.moves_source):
            if not is_affordable and replay_s:
                runner.notify_once(_SLOW.format(edit.name))
            self._budget.spend(_RESTART_S + replay_s)
            epoch.output.close()
            run.edits[timed.number] = timed
            run.bring_edits_forward(element)
            return pipeline.reopen(run, position)
        run.edits[timed.number] = timed
        epoch.source.status.late_edits.append(timed)
        return epoch
