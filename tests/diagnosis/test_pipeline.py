"""The rules for `tf.data` pipelines and for a run's circumstances, each against its lookalikes."""

from dataclasses import replace

import pytest

from tests.diagnosis.runs import GB, ON_GPU, SLOW_SOURCE, report, run, starved, times
from tfthroughput._diagnosis.circumstances import CIRCUMSTANCE_RULES
from tfthroughput._diagnosis.measurements import Converter, Source, Stage, Stall
from tfthroughput._diagnosis.pipeline import PIPELINE_RULES

WAITING = times(wait=0.285)


def stage(method, element_s=1e-6, parallelism=1, **facts):
    timed = {"element_s": element_s, "batch_s": 32 * element_s / parallelism}
    done = {"elements": 3200, "total_s": 3200 * element_s, "element_bytes": 10**5, "length": 3200}
    return Stage(method, method, "train.py", 7, parallelism=parallelism, **timed | done | facts)


def pipeline(*stages, cpu_fraction=None, seen=None, **changes):
    """The changes to a run that is fed by these stages, between a source and a batch."""
    stages = [stage("range"), *stages, stage("batch")]
    linked = [
        replace(one, upstream=n, downstream=tuple(later.method for later in stages[n + 1 :]))
        for n, one in enumerate(stages)
    ]
    source = Source("tf.data", stages=tuple(linked), cpu_fraction=cpu_fraction, seen_fraction=seen)
    return {"source": source, "times": WAITING, "epochs": 1} | changes


AUGMENT = stage("map", 0.01, is_random=True)
DECODE = stage("map", 0.08, 8, asks_parallel=True)
PYTHON = stage("map", 0.01, runs_python=True)
SHUFFLE = stage("shuffle", buffer_size=3000, is_random=True)
ROWS = stage("from_generator", 0.01, runs_python=True, fields=200)
SIEVE = stage("filter", 0.01, elements=64)
FED = {"times": times()}
WINDOWS_AND = [(AUGMENT, {}), (stage("prefetch"), FED)]
CROWDED = {"other_cores": 7.0, "free_cores": 4.0}

# Code: the planted fault, words that the finding must have, and the lookalikes.
CASES = {
    "serial-map": (
        pipeline(AUGMENT),
        "map at train.py:7 takes 10 ms an element",
        [pipeline(AUGMENT, **FED), pipeline(DECODE), pipeline(AUGMENT, times=times(wait=9.0))],
    ),
    "python-in-pipeline": (
        pipeline(PYTHON, cpu_fraction=0.9),
        "tfthroughput.tune()",
        [pipeline(PYTHON, cpu_fraction=0.1), pipeline(PYTHON, DECODE, **FED)],
    ),
    "serial-reads": (
        pipeline(stage("interleave", 0.01, cycle_length=6)),
        "num_parallel_calls=6",
        [
            pipeline(stage("interleave", 0.04, 4)),
            pipeline(stage("take", length=1), stage("TFRecordDataset", 0.01)),
        ],
    ),
    "unbatched-map": (
        pipeline(stage("map", 5e-4, batch_s=0.2, is_light=True)),
        "Move batch() before",
        [pipeline(stage("map", 3e-5), **FED), pipeline(AUGMENT)],
    ),
    "repeated-decoding": (
        pipeline(DECODE, epochs_planned=9),
        "It needs 320 MB",
        [
            pipeline(DECODE),
            pipeline(DECODE, stage("cache"), epochs_planned=9),
            pipeline(stage("map", is_random=True), DECODE, epochs_planned=9),
            pipeline(stage("repeat"), DECODE, epochs_planned=9),
            pipeline(stage("random"), DECODE, epochs_planned=9),
            pipeline(SHUFFLE, stage("take"), DECODE, epochs_planned=9),
            pipeline(SHUFFLE, stage("zip"), DECODE, epochs_planned=9),
            pipeline(SHUFFLE, stage("batch"), DECODE, epochs_planned=9),
            pipeline(stage("map", reads_a_variable=True), DECODE, epochs_planned=9),
            pipeline(DECODE, epochs_planned=9, free_memory_bytes=GB // 2),
        ],
    ),
    "shuffle-fill": (
        pipeline(DECODE, SHUFFLE, warmup_s=30, **FED),
        "about 30 s to fill its buffer before the first step",
        [
            pipeline(SHUFFLE, DECODE, **FED),
            pipeline(DECODE, replace(SHUFFLE, buffer_size=8), **FED),
        ],
    ),
    "cache-after-random": (
        pipeline(AUGMENT, stage("cache"), **FED),
        "every epoch gets the same ones",
        [
            pipeline(stage("cache"), AUGMENT, **FED),
            pipeline(SHUFFLE, stage("cache"), SHUFFLE, epochs=3, **FED),
            pipeline(AUGMENT, stage("cache"), mode="evaluate", **FED),
        ],
    ),
    "unbatched-windows": (
        pipeline(stage("window"), stage("flat_map", 0.01)),
        "tf.gather(series, starts",
        [pipeline(stage("window"), stage("flat_map"), one, **fed) for one, fed in WINDOWS_AND],
    ),
    "unbatched-generator": (
        pipeline(ROWS, seen=0.02),
        "yield whole batches",
        [
            pipeline(ROWS, seen=0.8),
            pipeline(ROWS),
            pipeline(replace(ROWS, fields=2), seen=0.0),
            pipeline(ROWS, seen=0.02, **FED),
        ],
    ),
    "wasteful-filter": (
        pipeline(SIEVE),
        "keeps 2.0%",
        [
            pipeline(SIEVE, **FED),
            pipeline(replace(SIEVE, elements=3000)),
            pipeline(SIEVE, stage("cache")),
            pipeline(replace(SIEVE, batch_s=0.001), AUGMENT),
        ],
    ),
    "cpu-shared": (
        {"times": WAITING, "source": SLOW_SOURCE, **CROWDED},
        "keep 7.0 cores busy",
        [
            CROWDED,
            {"times": WAITING, "source": replace(SLOW_SOURCE, cpu_fraction=0.1), **CROWDED},
            {"times": WAITING, "source": SLOW_SOURCE, "other_cores": 1.0, "free_cores": 7.0},
        ],
    ),
    "long-stall": ({"stall": Stall(7, 40, True)}, "Step 7 stood still for 40 s", []),
    "slow-first-epoch": ({"slow_first_epoch": WAITING}, "89% of its 32 s", []),
}


def test_every_rule_has_a_case():
    rules = (*PIPELINE_RULES, *CIRCUMSTANCE_RULES)
    assert {rule.__name__.replace("_", "-") for rule in rules} == CASES.keys()


@pytest.mark.parametrize("code", CASES)
def test_a_planted_fault_is_found_and_its_lookalikes_are_not(code):
    planted, words, lookalikes = CASES[code]
    [finding] = report(**planted).findings
    assert finding["code"] == code
    assert words in f"{finding['message']} {finding['fix']}"
    for changes in lookalikes:
        assert code not in [found["code"] for found in report(**changes).findings], changes


@pytest.mark.parametrize(
    ("slow", "cpu_fraction"),
    [
        (PYTHON, 0.9),
        (PYTHON, 0.1),
        (replace(AUGMENT, is_from_a_helper=True), None),
        (stage("interleave", 0.01, cycle_length=6, runs_python=True), 0.1),
        (stage("map"), None),
    ],
)
def test_a_tuned_dataset_is_not_told_to_tune(slow, cpu_fraction):
    for is_tuned in (False, True):
        found = report(**pipeline(replace(slow, is_tuned=is_tuned), cpu_fraction=cpu_fraction))
        assert ("tfthroughput.tune()" in str(found)) != is_tuned


def test_only_a_filter_that_always_keeps_the_same_is_told_to_cache():
    assert ".cache()" in report(**pipeline(stage("repeat"), SIEVE)).next_step
    drawn = report(**pipeline(stage("repeat"), replace(SIEVE, is_random=True)))
    assert "cache" not in drawn.next_step


def test_a_call_that_makes_many_branches_is_timed_as_one():
    branch = stage("skip", 0.001, downstream=("zip",))
    stages = (*(replace(branch) for _ in range(8)), stage("zip", 0.002, upstream=8))
    judged = report(source=Source("tf.data", stages=stages), times=WAITING)
    assert [(row["name"], row["is_limiting"]) for row in judged.stages] == [
        ("skip", True),
        ("zip", False),
    ]
    assert judged.stages[0]["share"] == pytest.approx(0.8)


def test_validation_that_fills_a_shuffle_buffer_is_told_not_to_shuffle():
    validation = run(**pipeline(DECODE, SHUFFLE, iterators=3))
    judged = report(validation=validation, validation_s=32.0)
    assert judged.findings[0]["code"] == "shuffled-validation"
    assert "remove that shuffle()" in judged.next_step


@pytest.mark.parametrize(
    ("epochs", "advice"),
    [(41, "validation_freq=10)"), (3, "validation_freq=3)"), (1, "Validate on less data")],
)
def test_a_costly_set_up_counts_as_validation_and_the_advice_still_validates(epochs, advice):
    brief = {"times": times(40, compute=0.001), "steps": 41}
    validation = run(epochs=41, warmup_s=0.1, **brief)
    judged = report(validation=validation, validation_s=2.5, epochs_planned=epochs, **brief)
    assert (judged.verdict, judged.findings) == ("validation-bound", [])
    assert advice in judged.next_step


def test_the_start_of_workers_is_no_stall():
    source = Source("tf.data", converter=Converter("rewritten", "", "", 2))
    assert not report(source=source, stall=Stall(1, 4, True)).findings
    assert report(source=source, stall=Stall(50, 4, True)).findings


def test_the_stages_of_a_report_and_the_range_to_expect():
    judged = report(**pipeline(stage("map", 0.005, 2), AUGMENT))
    assert [row["is_limiting"] for row in judged.stages] == [False, False, True, False]
    assert [row["share"] for row in judged.stages] == pytest.approx([0, 0.2, 0.8, 0], abs=0.001)
    assert "80% of the pipeline: map at train.py:7, 10 ms an element, 1 at a time." in str(judged)
    assert judged.expected_step_range_ms == pytest.approx([65.6, 108.8])  # The other map takes 80.
    assert judged.next_step.endswith("AUTOTUNE. On these 8 cores, expect 66 ms to 109 ms a step.")


def test_stages_without_times_have_no_share():
    source = Source("tf.data", stages=(Stage("range", "range"),))
    [row] = report(source=source, times=WAITING).stages
    assert [key for key, value in row.items() if value is not None] == ["name"]


def test_busy_cores_lower_what_is_promised():
    run = {"times": times(wait=1.178), "source": SLOW_SOURCE, "cpu_s": 1.2}
    alone, crowded = report(**run), report(**run, **CROWDED)
    assert crowded.expected_step_ms == pytest.approx(2 * alone.expected_step_ms)


CONVERTED = Converter("indexed", "", "", 8)


@pytest.mark.parametrize(
    ("source", "words", "never"),
    [
        ({"is_finite": True}, "to_tf_dataset(..., cache=True)", "workers"),
        ({}, "Wrap the validation data in to_tf_dataset()", "cache"),
        ({"is_finite": True, "may_draw": True}, "Wrap the validation data", "cache"),
        ({"kind": "tf.data", "is_finite": True, "stages": (AUGMENT,)}, "parallel", "cache"),
        ({"converter": CONVERTED}, "no free core", "cache"),
        ({"converter": CONVERTED, "is_finite": True}, "its to_tf_dataset() cache=True", "Wrap"),
        ({"kind": "tf.data", "is_finite": True}, ".cache()", "to_tf_dataset"),
        ({"kind": "torch", "loader_workers": 0}, "num_workers=8", "to_tf_dataset"),
        ({"kind": "torch-iterable", "loader_workers": 0}, "get_worker_info", "to_tf_dataset"),
    ],
)
def test_slow_validation_is_told_only_what_suits_its_source(source, words, never):
    validation = starved(source=replace(SLOW_SOURCE, **source))
    text = report(validation=validation, validation_s=120.0, setup=ON_GPU).next_step
    assert (words in text, never in text) == (True, False)


def test_one_stall_is_not_told_to_convert():
    judged = report(times=times(wait=0.4), source=SLOW_SOURCE, stall=Stall(7, 40, True))
    assert judged.verdict == "input-bound"
    assert judged.next_step.startswith("The other steps do not wait.")


def test_a_whole_predict_is_not_told_to_run_for_longer():
    judged = report(mode="predict", steps=3, times=times(2), warmup_s=0.1, is_finished=True)
    assert judged.summary == "predict() took 172 ms for 3 steps."
    assert judged.next_step.startswith("Nothing.")


def test_workers_that_are_kept_from_the_cores_are_not_called_idle():
    source = replace(SLOW_SOURCE, converter=replace(CONVERTED, busy_fraction=0.1))
    judged = report(times=WAITING, source=source, other_cores=7.5, free_cores=2.0)
    assert judged.next_step.startswith("Other programs hold the cores")


def test_workers_that_wait_for_storage_do_not_miss_the_cores():
    source = replace(SLOW_SOURCE, converter=CONVERTED, cpu_fraction=0.05)
    judged = report(times=WAITING, source=source, other_cores=7.5, free_cores=2.0)
    assert "raise workers=, or use faster storage" in judged.next_step
