from dataclasses import replace

import pytest

from tests.diagnosis.runs import GB, ON_GPU, SLOW_SOURCE, report, run, starved, times
from tfthroughput._diagnosis import diagnose, find_straggler
from tfthroughput._diagnosis.measurements import Converter, Times

FRACTIONS = ("data_wait_fraction", "compute_fraction", "callback_fraction", "overhead_fraction")


@pytest.mark.parametrize(
    ("verdict", "changes"),
    [
        ("compute-bound", {}),
        ("input-bound", {"times": times(wait=0.02)}),
        ("input-bound", {"times": times(1, wait=60)}),
        ("callback-bound", {"times": times(callback=0.03), "callbacks_s": {"Plotter": 3.0}}),
        ("overhead-bound", {"times": times(overhead=0.04)}),
        ("overhead-bound", {"times": times(wait=0.0008, compute=0.0005)}),
        ("validation-bound", {"validation": run(steps=300, times=times(299))}),
        ("compute-bound", {"validation": run(steps=20, times=times(19), warmup_s=60)}),
        ("too-short", {"times": times(3, wait=0.1)}),
        ("too-short", {"times": times(2, compute=30)}),
        ("unknown", {"split": False}),
    ],
)
def test_the_verdict(verdict, changes):
    assert report(**changes).verdict == verdict


def test_a_healthy_run_is_told_that_nothing_is_wrong():
    judged = report(source=SLOW_SOURCE)
    assert judged.summary.endswith("Nothing is wrong outside the model.")
    assert (judged.findings, judged.hot_lines) == ([], [])
    assert sum(getattr(judged, name) for name in FRACTIONS) == pytest.approx(1)


@pytest.mark.parametrize(
    "changes", [{"times": times(wait=0.006)}, {"setup": replace(ON_GPU, eager=True)}]
)
def test_a_run_with_a_lesser_fault_is_not(changes):
    judged = report(**changes)
    assert judged.verdict == "compute-bound"
    assert "Nothing is wrong" not in str(judged)


@pytest.mark.parametrize("converter", [None, Converter("indexed", "", "", 8)])
def test_a_small_wait_is_put_after_the_model(converter):
    source = replace(SLOW_SOURCE, converter=converter)
    judged = report(times=times(wait=0.015, compute=0.084), source=source)
    assert judged.verdict == "compute-bound"
    first, _, rest = judged.next_step.partition(". ")
    assert first.startswith("The model is the limit") and "15% of a step at most" in first
    assert "the limit" not in rest


def test_what_is_unknown_is_none():
    empty, unsplit = report(steps=0, times=Times()), report(split=False)
    assert [getattr(empty, key) for key in ("step_ms", "samples_per_second", *FRACTIONS)] == [
        None
    ] * 6
    assert [getattr(unsplit, name) for name in FRACTIONS] == [None] * 4
    assert unsplit.step_ms == pytest.approx(36)


def test_the_whole_text_of_a_starved_run():
    assert str(diagnose(starved(card={"utilization_percent": 3, "process_memory_bytes": GB}))) == (
        "Input-bound: 97% of each 1214 ms step is spent waiting for data. The model needs 35 ms.\n"
        "  57%  utils.py:95   x = rgb_to_hsv(np.array(image) / 255.)\n"
        "  23%  utils.py:103  image_data = hsv_to_rgb(x)\n"
        "  The loader's time is 98% CPU and 2% I/O or other waiting. It takes 400 MB of memory to "
        "make a\n    batch of 167 MB.\n"
        "  Data wait 97%, compute 3%, callbacks 0%, overhead 0%.\n"
        "  26 samples/s over 101 steps. Warm-up 4000 ms.\n"
        "  GPU 0 (Card): 3% busy, 23 GB of 24 GB reserved, 2.0 GB in use, 1700 MHz, 340 W, 70 C.\n"
        "  The GPU works, and the model is on it. It is idle for want of data.\n"
        "Next: Wrap the generator in to_tf_dataset(). On these 8 cores, "
        "expect 121 ms to 200 ms a step. If it\n"
        "  says that the source cannot be split, expect that only after the edit that it names."
    )


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ("rewritten", "the loop's iterations are spread over 4 workers, busy 50% of the time."),
        ("indexed", "the source's items are spread over 4 workers"),
        ("sharded", "the shards are spread over 4 workers"),
        ("mapped", "only the mapped function is spread over 4 workers"),
        ("serial", "the loading runs in one piece, with 4 workers"),
        ("newer", "newer, 4 workers"),
    ],
)
def test_the_converters_strategy_is_put_in_plain_words(strategy, words):
    judged = report(source=replace(SLOW_SOURCE, converter=Converter(strategy, "", "", 4, 0.5)))
    assert f"to_tf_dataset: {words}" in str(judged)
    assert judged.converter["strategy"] == strategy


def test_a_figure_that_the_driver_withholds_is_not_available():
    text = str(report(card={"utilization_percent": None, "memory_used_bytes": None}))
    assert "utilisation not available, memory not available" in text


@pytest.mark.parametrize(
    ("source", "cores", "words", "expected_ms"),
    [
        ({"cpu_fraction": 0.0}, 2, "Wrap the generator", 37.5),
        ({}, 64, "Wrap the generator", 37.5),
        ({}, 1, "workers would gain little", 1176),
        ({"converter": Converter("indexed", "", "", 2, 0.2)}, 8, "mostly idle", None),
        ({"memory_bytes": 6 * GB}, 8, "More workers would exhaust RAM", None),
        ({"converter": Converter("serial", "line 7 keeps a total", "", 1)}, 8, "line 7", None),
        ({"converter": Converter("indexed", "", "", 8)}, 8, "no free core", None),
        ({"converter": Converter("indexed", "", "", 2)}, 8, "raise workers=", None),
        ({"memory_bytes": 6 * GB}, 2, "36 times the data that it delivers", None),
        ({"kind": "tf.data", "hot_lines": ()}, 8, "num_parallel_calls", None),
    ],
)
def test_the_next_step_suits_the_source(source, cores, words, expected_ms):
    judged = diagnose(starved(source=replace(SLOW_SOURCE, **source), cores=cores))
    assert words in judged.next_step
    assert judged.expected_step_ms == pytest.approx(expected_ms)


def test_slow_validation_shows_its_own_lines():
    judged = report(validation=starved(steps=21, times=times(20, wait=1.0)), validation_s=21.0)
    assert judged.hot_lines[0]["line"] == 95
    assert judged.next_step.startswith("Validation waits for data 97%")
    assert "Wrap the validation data in to_tf_dataset()" in judged.next_step


def test_validation_that_is_too_short_for_its_workers_is_not_sent_to_explain():
    source = replace(SLOW_SOURCE, converter=Converter("rewritten", "", "", 2, 0.2))
    validation = starved(steps=21, times=times(20, wait=1.0), source=source)
    step = report(validation=validation, validation_s=21.0).next_step
    assert "Its own workers are mostly idle" in step and "explain()" not in step


def host(name, **parts):
    return report(setup=replace(ON_GPU, host=name, hosts=3), times=times(**parts))


def test_the_host_that_the_others_wait_for_is_named():
    waiting = [host(name, compute=0.1) for name in ("worker-0", "worker-2")]
    late = find_straggler([*waiting, host("worker-1", wait=0.065).to_dict()])
    assert (late.host, round(late.delay_ms)) == ("worker-1", 65)
    assert late.message.endswith("because of its data.")
    assert "Nothing is wrong on this host" in waiting[0].summary


def test_no_host_is_blamed_when_all_are_alike_or_one_is_alone():
    assert find_straggler([host("a", wait=0.06), host("b", wait=0.062)]) is None
    assert find_straggler([host("a", wait=0.06), report()]) is None
