"""Choosing, zooming and reading runs with known contents, in real TensorBoard and a browser."""

import re
import shutil
from pathlib import Path

import pytest

from tests.dashboard.browser import axis, frame_of, names, plot, point_at, traces, until
from tests.dashboard.logs import HOT_LINES, LONG_LINE, stage, write_fit, write_steps
from tfthroughput._events.writer import EventWriter

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)> & #?+%"
SWEEP = "sweep/resnet50_imagenet_heavy-augment_bs256_lr{}e-3_warmup5_cosine_mixed-precision_seed{}"
STAGES = [
    stage("from_generator", 0.1, ms_per_element=2, parallelism=1),
    stage(MARKUP, 0.8, file="/p/train.py", line=14, parallelism=4, is_limiting=True),
    stage("batch", None),
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    write_fit(folder / "fast", 600, 20, stalls={412: 3000}, hot_lines=HOT_LINES, gpus=8)
    write_fit(folder / "slow", 400, 50, stages=STAGES)
    for n in range(25):
        write_fit(folder / SWEEP.format(n % 5, n // 5), 10)
    return folder


def is_inside(node):
    return node.evaluate(
        """node => {
            const box = node.getBoundingClientRect();
            return box.width > 0 && box.left >= 0 && box.right <= innerWidth && box.top >= 0
                && box.bottom <= innerHeight && node.scrollWidth <= Math.ceil(box.width);
        }"""
    )


@pytest.mark.parametrize("zoom", [(), (None, "300-500"), (None, "410-414")])
def test_a_spike_has_its_true_height_and_step_at_every_zoom(tab, zoom):
    frame = tab.show("fast", *zoom)
    ends = [int(end) for end in zoom[1].split("-")] if zoom else [0, 600]
    until(lambda: axis(frame, "x") == ends)
    steps, times = traces(frame)["Slowest step"]
    assert max(zip(times, steps, strict=True)) == (3000, 412)
    assert 3000 < axis(frame, "y")[1] < 3500
    expect(frame.locator(".slowest")).to_contain_text("3,000 ms at step 412")
    tooltip = frame.locator(".step .tooltip")
    until(lambda: point_at(tab.page, frame, 412) or is_inside(tooltip))
    expect(tooltip).to_contain_text("Slowest: step 4123,000")


def test_the_value_axis_follows_the_zoom(tab):
    frame = tab.show("fast", None, "100-400")
    until(lambda: axis(frame, "x") == [100, 400])
    assert 20 < axis(frame, "y")[1] < 25


def test_spikes_can_be_cut_to_see_the_usual_steps(tab):
    frame = tab.show("fast")
    frame.get_by_role("button", name="Cut spikes").click()
    until(lambda: 20 < axis(frame, "y")[1] < 25)
    frame.get_by_role("button", name="Show spikes").click()
    until(lambda: axis(frame, "y")[1] > 3000)


def test_a_drag_zooms_both_runs_and_the_view_survives_a_reload(tab):
    frame = tab.show("slow")
    frame.select_option("select.second", "fast")
    expect(frame.locator("h2")).to_have_text(["slow", "fast"])
    expect(frame.locator(".zoom").first).to_contain_text("Drag across a chart to zoom")
    point_at(tab.page, frame, 100)
    tab.page.mouse.down()
    point_at(tab.page, frame, 300, moves=3)
    tab.page.mouse.up()
    right = frame.locator("article").last
    until(lambda: axis(right, "x", "memory") == pytest.approx([100, 300], abs=2))
    zoom = axis(right, "x")
    assert axis(frame, "x") == zoom

    until(lambda: tab.page.evaluate("location.hash").endswith("zoom={}-{}".format(*zoom)))
    tab.page.reload()
    frame = frame_of(tab.page)
    expect(frame.locator("h2")).to_have_text(["slow", "fast"])
    assert axis(frame, "x") == zoom
    plot(frame).dblclick()
    until(lambda: axis(frame, "x") == [0, 600])


def test_a_drag_that_spans_a_live_update_zooms_to_what_was_dragged(tab, logs):
    with EventWriter(logs / "growing") as writer:
        write_steps(writer, range(1, 201))
        frame = tab.show("growing")
        point_at(tab.page, frame, 50)
        tab.page.mouse.down()
        point_at(tab.page, frame, 100, moves=3)
        write_steps(writer, range(201, 1001))
    for _ in range(3):  # The second is asked for after the writing, and the third after it is read.
        tab.page.wait_for_event("request", lambda request: "run=growing" in request.url)
    point_at(tab.page, frame, 150, moves=3)
    tab.page.mouse.up()
    until(lambda: axis(frame, "x") == pytest.approx([50, 150], abs=1))
    frame.get_by_role("button", name="Show all").click()
    until(lambda: axis(frame, "x") == [0, 1000])


def test_the_faster_run_is_named_first_in_either_order(tab):
    frame = tab.show("fast", "slow")
    expect(frame.locator(".notices")).to_have_text("“fast” is 2.50x as fast as “slow”.")
    frame.get_by_role("button", name="Swap").click()
    expect(frame.locator("h2")).to_have_text(["slow", "fast"])
    expect(frame.locator(".notices")).to_have_text("“fast” is 2.50x as fast as “slow”.")


def test_many_runs_can_be_filtered_and_told_apart(tab):
    until(lambda: sum(name.startswith("sweep") for name in names(tab.url)) == 25)
    frame = tab.show(SWEEP.format(0, 0))
    frame.get_by_placeholder("Filter runs").fill("SEED4 lr3")
    labels = ["sweep/…lr0e-3_…seed0", "sweep/…lr3e-3_…seed4"]
    expect(frame.locator("select.first option")).to_have_text(labels)
    frame.select_option("select.second", label=labels[1])
    expect(frame.locator("h2")).to_have_text([SWEEP.format(0, 0), SWEEP.format(3, 4)])
    frame.get_by_placeholder("Filter runs").fill("")


def test_two_fits_have_a_boundary_and_the_verdict_says_which_it_covers(tab, logs):
    write_fit(logs / "twice", 210, 80)
    write_fit(logs / "twice", 390, 20, verdict="compute-bound")
    frame = tab.show("twice")
    expect(frame.locator(".verdict")).to_have_text("compute-bound")
    expect(frame.locator(".scope")).to_contain_text("are of fit 2, from step 211")
    shapes = plot(frame).evaluate("node => node.layout.shapes.map(s => [s.type, s.x0, s.x1])")
    assert shapes == [["rect", 0, 210], ["line", 210, 210]]
    steps, times = traces(frame)["Compute"]
    assert times == [20 if step <= 210 else 5 for step in steps]


def test_the_keyboard_zooms_scrolls_and_walks_the_lists(tab):
    frame, keyboard = tab.show("fast"), tab.page.keyboard
    plot(frame).focus()
    for key, ends in [("+", [150, 450]), ("ArrowRight", [225, 525]), ("0", [0, 600])]:
        keyboard.press(key)
        until(lambda ends=ends: axis(frame, "x") == ends)

    frame.focus("select.second")
    offered = frame.locator("select.second option").evaluate_all("all => all.map(o => o.value)")
    assert "fast" not in offered
    for name in offered[1:4]:
        keyboard.press("ArrowDown")
        expect(frame.locator("h2")).to_have_text(["fast", name])

    tab.page.set_viewport_size({"width": 1000, "height": 400})
    tab.page.click(".plugin-name[data-plugin-id='tfthroughput']")
    keyboard.press("PageDown")
    frame.wait_for_function("() => scrollY > 100")
    frame.click("h2")
    keyboard.press("End")
    frame.wait_for_function("() => scrollY + innerHeight >= document.body.scrollHeight - 2")


def test_a_zoom_does_not_outlast_the_steps_that_it_was_on(tab):
    short = SWEEP.format(0, 0)
    frame = tab.show("slow", "fast", "450-550")
    expect(frame.locator(".zoom").first).to_contain_text("This run has only steps 1 to 400.")
    frame.get_by_role("button", name="Swap").click()
    expect(frame.locator("h2")).to_have_text(["fast", "slow"])
    assert axis(frame, "x") == [450, 550]

    frame.select_option("select.second", short)
    expect(frame.locator("h2")).to_have_text(["fast", short])
    until(lambda: axis(frame, "x") == [0, 600])

    frame = tab.show("slow", "fast", "450-550")
    frame.select_option("select.second", "")
    until(lambda: axis(frame, "x") == [0, 400])
    assert set(traces(frame)["Compute"][1]) == {12.5}


def test_the_arrow_keys_pass_over_the_run_that_is_compared(tab):
    compared = SWEEP.format(0, 1)
    frame = tab.show(SWEEP.format(0, 0), compared)
    frame.focus("select.first")
    for key, seed in [("ArrowDown", 2), ("ArrowDown", 3), ("ArrowUp", 2), ("ArrowUp", 0)]:
        tab.page.keyboard.press(key)
        expect(frame.locator("h2")).to_have_text([SWEEP.format(0, seed), compared])
        expect(frame.locator("select.first")).to_be_focused()


def test_the_focus_stays_on_the_control_that_was_used(tab, logs):
    frame, keyboard = tab.show("fast", "slow"), tab.page.keyboard

    def press(name, key="Enter"):
        frame.get_by_role("button", name=name).first.focus()
        keyboard.press(key)

    def focused():  # After the next answer has been drawn too.
        for _ in range(2):
            tab.page.wait_for_event("request", lambda request: "/data?" in request.url)
        return frame.evaluate("document.activeElement.textContent")

    plot(frame).focus()
    keyboard.press("+")
    until(lambda: axis(frame, "x") == [150, 450])
    press("Show all")
    until(lambda: axis(frame, "x") == [0, 600])
    assert focused() == "Show all"
    press("Cut spikes")
    press("Show spikes")
    press("Swap")
    expect(frame.locator("h2")).to_have_text(["slow", "fast"])
    assert focused() == "Swap"

    write_fit(logs / "news")
    expect(frame.locator(".news")).to_contain_text("New run")
    press("Dismiss")
    expect(frame.locator("select.first")).to_be_focused()

    frame.focus("select.second")
    keyboard.press("Home")
    expect(frame.locator("h2")).to_have_text(["slow"])
    expect(frame.locator("select.second")).to_be_focused()


def test_a_run_that_is_mostly_validation_is_not_called_level(tab, logs):
    write_fit(logs / "checked", 100, 51.5, validation_s=17.8, wall_s=23.0)
    write_fit(logs / "unchecked", 100, 50, validation_s=1.0, wall_s=6.0)
    frame = tab.show("checked", "unchecked")
    expect(frame.locator(".notices")).to_have_text(
        "Over the whole run, “unchecked” is 3.83x as fast as “checked”: 6.0 s against 23.0 s. "
        "Validation took 17.8 s of “checked” and 1.0 s of “unchecked”. "
        "In training alone, “unchecked” is 1.03x as fast as “checked”."
    )
    expect(frame.locator(".validation dd")).to_have_text(["18 s", "1.0 s"])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (100, "In all, “large” took 12.0 s for 12,800 samples, and “small” took 6.0 s for 3,200"),
        (25, "Over the whole run, “small” is 2.00x as fast as “large”: 6.0 s against 12.0 s."),
    ],
)
def test_whole_runs_with_other_batch_sizes_are_compared_by_samples(steps, expected, tab, logs):
    folder = logs / f"batch sizes {steps}"
    write_fit(folder / "large", steps, 100, samples_per_second=1280, warmup_s=2.0, wall_s=12.0)
    write_fit(folder / "small", 100, 50, warmup_s=1.0, wall_s=6.0)
    frame = tab.show(f"{folder.name}/large", f"{folder.name}/small")
    expect(frame.locator(".notices")).to_contain_text(expected.replace("“", f"“{folder.name}/"))


def test_a_run_of_few_steps_is_compared_as_a_whole_only(tab, logs):
    write_fit(logs / "validated", 100, 10, validation_s=5.0, wall_s=6.0)
    write_fit(logs / "brief", 5, 100, verdict="too-short", wall_s=0.5)
    expect(tab.show("validated", "brief").locator(".notices")).to_have_text(
        "In all, “validated” took 6.0 s for 100 steps, and “brief” took 0.5 s for 5 steps: a ratio "
        "of 12.00x. Validation took 5.0 s of “validated” and none of “brief”. "
        "There are too few steps to compare their speed."
    )


def test_a_narrow_window_shows_the_whole_source_line(tab):
    frame = tab.show("fast")
    tab.page.set_viewport_size({"width": 340, "height": 1000})
    expect(frame.locator(".source")).to_have_text(LONG_LINE)
    frame.locator(".source").scroll_into_view_if_needed()
    until(lambda: is_inside(frame.locator(".source")))
    frame.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_eight_gpus_have_eight_colours_and_a_whole_tooltip(tab):
    frame = tab.show("fast")
    colours = plot(frame, "utilisation").evaluate("node => node.data.map(t => t.line.color)")
    assert len(set(colours)) == 8
    tab.page.set_viewport_size({"width": 1400, "height": 620})
    tooltip = frame.locator(".memory .tooltip")
    until(lambda: point_at(tab.page, frame, 590, "memory") or is_inside(tooltip))
    expect(tooltip).to_contain_text(re.compile(r"GPU 0 reserved10.*GPU 7 in use8\.0"))


def test_the_stages_are_a_row_with_the_limiting_one_marked(tab, logs):
    converter = {"strategy": "rewritten", "workers": 4, "busy_fraction": 0.5}
    write_fit(logs / MARKUP, converter=converter, reuse_hit_rate=0.93, summary=MARKUP)
    frame = tab.show("slow", MARKUP)
    expect(frame.locator(".stage")).to_have_text(
        ["from_generator10%2.0 ms each", f"{MARKUP}train.py:1480%4 in parallelLimiting", "batch"]
    )
    expect(frame.locator(".limiting b").first).to_have_text(MARKUP)
    expect(frame.locator("p.workers")).to_have_text(
        "to_tf_dataset: split by iteration4 workers, busy 50% of the time. Reuse hit rate 93%."
    )
    assert frame.locator("img").count() == 0


def test_a_log_from_before_statuses_and_slowest_steps_shows_in_full(tab, logs):
    shutil.copytree(Path(__file__).with_name("format-1"), logs / "sample")
    frame = tab.show("sample")
    expect(frame.locator(".source").first).to_contain_text("time.sleep")
    expect(frame.locator(".verdict")).to_have_text("input-bound")
    expect(frame.locator(".state-name")).to_have_text("state unknown")
    assert list(traces(frame)) == ["Compute", "Data wait", "Callbacks", "Overhead"]


def test_a_run_that_only_tensorboard_can_read_keeps_its_slowest_step(tab, logs, tmp_path):
    write_fit(tmp_path, 100_000, stalls={77_777: 3000})
    (file,) = tmp_path.glob("events.*")
    (logs / "sampled").mkdir()
    file.rename(logs / "sampled" / file.stem)  # The tab reads files by their suffix.
    frame = tab.show("sampled")
    expect(frame.locator(".state")).to_have_text("Finished at step 100,000.")
    expect(frame.locator(".slowest")).to_contain_text("3,000 ms at step 77,777")


def test_bad_logs_are_explained(tab, logs):
    write_fit(logs / "newer", schema=99)
    write_fit(logs / "cut")
    (cut,) = (logs / "cut").glob("events.*")
    content = cut.read_bytes()
    cut.write_bytes(content[: content.index(b"input-bound")] + b"\xff" * 999)
    problems = tab.show("newer", "cut").locator(".problem")
    expect(problems).to_contain_text(["Upgrade tfthroughput", "no report"])


def test_the_late_host_is_named(tab, logs):
    for name, wait in (("worker-0", 0.01), ("worker-1", 0.6)):
        write_fit(logs / "cluster" / name, step_ms=100, host=name, data_wait_fraction=wait)
    frame = tab.show("cluster/worker-0")
    expect(frame.locator(".notices")).to_contain_text("The other hosts wait for worker-1")


def test_bursts_are_averaged(tab, logs):
    with EventWriter(logs / "bursts") as writer:
        for step in range(1, 401):
            ms = 190 if step % 2 else 10
            values = {"throughput/step_ms": ms, "throughput/samples_per_second": 8000 / ms}
            writer.scalars(step, values)
    frame = tab.show("bursts")
    until(lambda: axis(frame, "x") == [0, 400])
    assert traces(frame, "rate")["Samples/s"][1] == pytest.approx([80] * 41)
    assert traces(frame)["Step"][1] == pytest.approx([100] * 41)


def test_plotly_that_fails_to_load_is_not_said_to_be_missing(tab):
    tab.show("fast")
    tab.page.route("**/plotly.js", lambda route: route.abort())
    tab.page.reload()
    frame = frame_of(tab.page)
    expect(frame.locator(".error")).to_contain_text("plotly, did not load")
    expect(frame.locator(".error")).not_to_contain_text("pip install")
    expect(frame.locator(".sketch circle").first).to_be_attached()
    expect(frame.locator(".slowest")).to_contain_text("3,000 ms at step 412")

    tab.page.unroute("**/plotly.js")
    missing = {"error": "not installed", "missing": True}
    tab.page.route("**/plotly.js", lambda route: route.fulfill(status=404, json=missing))
    frame.get_by_role("button", name="Try again").click()
    expect(frame.locator(".error")).to_contain_text("pip install plotly")

    tab.page.unroute("**/plotly.js")
    frame.get_by_role("button", name="Try again").click()
    assert "Slowest step" in traces(frame)
    expect(frame.locator(".error")).to_have_count(0)
