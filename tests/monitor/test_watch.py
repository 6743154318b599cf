import time

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from tests.monitor.helpers import problems, top_line, watched
from tfthroughput import Report, watch


def work(batch):
    time.sleep(0.03)


def test_the_fetch_is_timed_against_the_body(capsys):
    got = []
    for batch in (loop := watch(w.Indexed(0.06, 8)[n] for n in range(8))):
        got.append(batch)
        work(batch)
    report = loop.report
    assert all(x is w.X for x, _ in got)
    assert (report.mode, report.verdict, report.steps) == ("watch", "input-bound", 8)
    assert 0.5 < report.data_wait_fraction < 0.8
    assert list(problems(report)) == ["no-prefetch"]
    assert top_line(report) == "self.work(self.seconds)"
    assert capsys.readouterr().out.startswith("Input-bound")


def test_passes_add_up_and_the_time_between_them_is_left_out(tmp_path, capsys):
    loop = watch([(w.X, w.Y)] * 6, log_dir=tmp_path)
    assert (loop.report, len(loop)) == (None, 6)
    for _ in range(3):
        for batch in loop:
            work(batch)
        time.sleep(0.3)
    assert (loop.report.steps, loop.report.verdict) == (18, "compute-bound")
    assert loop.report.data_wait_fraction + loop.report.overhead_fraction < 0.2
    assert Report.load(tmp_path).to_dict() == loop.report.to_dict()
    assert capsys.readouterr().out.count("Nothing is wrong") == 1


def test_a_break_an_error_and_a_dropped_watch_all_end_it():
    assert watched(w.generator(0), work, 3).steps == 4
    with pytest.raises(ZeroDivisionError):
        list(loop := watch((1 / n for n in (2, 1, 0)), verbose=0))
    assert loop.report.steps == 2
    stepped = watch(w.generator(0), verbose=0)
    assert [next(stepped)[0] is w.X for _ in range(3)] == [True] * 3
    assert stepped.report.steps == 2
    del stepped  # The fixture checks that its thread has ended.


def test_two_passes_at_once_both_get_every_batch():
    loop = watch(range(3), verbose=0)
    assert [(a, b) for a in loop for b in loop] == [(a, b) for a in range(3) for b in range(3)]


def test_a_dataset_that_prefetches_is_healthy():
    report = watched(w.dataset(0.01), work, 20)
    assert "Nothing is wrong" in report.summary
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)


def test_a_function_that_is_traced_for_every_shape():
    @tf.function
    def step(x):
        time.sleep(0.15)  # Python runs only while tracing.
        return tf.reduce_sum(x)

    report = watched((np.ones((2, n)) for n in range(1, 99)), step, 12)
    assert report.verdict == "overhead-bound"
    assert "(2, 1)" in problems(report)["retracing"]
    assert "input_signature" in report.next_step


def test_it_says_what_an_asynchronous_device_does(on_gpu):
    assert "The device is asynchronous" in str(watched(w.generator(0), work, 2))


def test_what_cannot_be_watched_is_refused():
    with pytest.raises(TypeError, match="iterable of batches"):
        watch(3)
    with pytest.raises(TypeError, match="Call the function"):
        list(watch(lambda: w.generator(0), verbose=0))
    with pytest.raises(RuntimeError, match=r"inside a tf\.function"):
        tf.function(lambda: list(watch([1])), autograph=False)()
