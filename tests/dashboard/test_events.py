import json
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar import layout_pb2

from tfthroughput._events import REPORT_TAG
from tfthroughput._events.reader import RunReader
from tfthroughput._events.writer import EventWriter


def logged(folder, tag):
    """(step, value) pairs, as TensorBoard's own reader finds them."""
    return [
        (event.step, value)
        for path in sorted(folder.glob("events.out.tfevents.*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == tag
    ]


def steps(folder, tag="a"):
    return [step for step, _ in logged(folder, tag)]


def test_unknown_values_and_repeated_steps_are_left_out(tmp_path):
    with EventWriter(tmp_path / "new") as writer:
        writer.scalars(0, {"a": 1.5, "b": None, "c": float("nan")})
        writer.scalars(0, {"a": 9, "b": 2})
        writer.scalars(4, {"a": 0})
        found = {tag: logged(tmp_path / "new", tag) for tag in "abc"}
    values = {tag: [(step, v.simple_value) for step, v in pairs] for tag, pairs in found.items()}
    assert values == {"a": [(0, 1.5), (4, 0)], "b": [(0, 2)], "c": []}


def test_steps_rise_across_writers_and_start_no_earlier_than_asked(tmp_path):
    for first_step in (0, 0, 100, 5):
        with EventWriter(tmp_path, first_step=first_step) as writer:
            writer.scalars(0, {"a": 1})
            writer.scalars(1, {"a": 1})
            writer.scalars(10, {"a": 1})
    assert steps(tmp_path) == [0, 1, 10, 11, 20, 101, 110, 111, 120]


def test_steps_rise_after_a_long_file_that_a_crash_cut_short(tmp_path):
    with EventWriter(tmp_path) as writer:
        for step in range(10_000):
            writer.scalars(step, {"a": 1})
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-7])
    with EventWriter(tmp_path) as writer:
        assert writer.offset == 9_998


def test_a_later_report_at_the_same_step_is_kept(tmp_path):
    with EventWriter(tmp_path) as writer:
        writer.report(3, {"verdict": "too-short"})
        writer.report(3, {"verdict": "input-bound"})
    assert steps(tmp_path, REPORT_TAG) == [3, 3]
    assert json.loads(logged(tmp_path, REPORT_TAG)[-1][1].tensor.string_val[0]) == {
        "version": 1,
        "report": {"verdict": "input-bound"},
    }


def test_a_folder_gets_one_custom_scalars_layout(tmp_path):
    for _ in range(2):
        with EventWriter(tmp_path) as writer:
            assert writer.offset == 0
    ((_, value),) = logged(tmp_path, "custom_scalars__config__")
    layout = layout_pb2.Layout.FromString(value.tensor.string_val[0])
    assert [category.title for category in layout.category] == ["Throughput", "GPU"]


def test_a_remote_folder_is_refused():
    with pytest.raises(ValueError, match="local folder"):
        EventWriter("scheme://bucket/logs")


def test_writing_does_not_import_tensorflow(tmp_path):
    code = (
        "import sys; from tfthroughput._events.writer import EventWriter;"
        "EventWriter(sys.argv[1]).scalars(0, {'a': 1}); print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"False"


def read(reader):
    assert reader.catch_up()
    return reader.log().series["a"].steps.tolist()


def test_the_reader_waits_for_half_a_record_and_skips_a_damaged_one(tmp_path):
    ends = []
    with EventWriter(tmp_path) as writer:
        for step in range(1, 6):
            writer.scalars(step, {"a": 1})
            ends.append(writer.path.stat().st_size)
    content = bytearray(writer.path.read_bytes())
    content[ends[0] + 2] ^= 1  # The length of the second record.
    content[ends[2] - 6] ^= 1  # The value in the third.
    writer.path.write_bytes(content[:-9])
    reader = RunReader(tmp_path)
    assert read(reader) == [1, 4]
    with writer.path.open("ab") as file:
        file.write(content[-9:])
    assert read(reader) == [1, 4, 5]
    writer.path.write_bytes(content[: ends[0]])
    assert read(reader) == [1]


def test_the_reader_goes_on_from_where_its_time_ran_out(tmp_path):
    with EventWriter(tmp_path) as writer:
        for step in range(20):
            writer.scalars(step, {"a": 1})
    reader = RunReader(tmp_path)
    assert [reader.catch_up(timeout_s=-1) for _ in range(10)] == [False] * 10
    assert read(reader) == list(range(20))
