"""A library's setting that the source itself changes holds from there on, as in plain code."""

import contextlib
import csv
import decimal
import functools
import itertools
import os
import time
import types
import warnings
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from PIL import ImageFile

from tests.converter.helpers import output_of, script
from tests.converter.test_settings import pandas_text, restoring
from tfthroughput import Loader, to_tf_dataset
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def show(pause_s=0.004):
    time.sleep(pause_s)
    shown = np.array([1 / 3]), decimal.Decimal(1) / 3, np.geterr()["over"], csv.field_size_limit()
    of_pillow = ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS
    return " ".join(map(str, (*shown, *of_pillow))), os.getpid()


def changed_and_shown(change, numbers, number, pause_s=0.004):
    if number in numbers:
        change()
    return show(pause_s)


def changing(change, numbers, part=range(40), pause_s=0.004):
    for number in part:
        yield changed_and_shown(change, numbers, number, pause_s)


def with_truncated_images():
    ImageFile.LOAD_TRUNCATED_IMAGES = True


def with_few_pixels():
    PIL.Image.MAX_IMAGE_PIXELS = 7


def with_precision():
    decimal.getcontext().prec = 3


printing = np.set_printoptions

CHANGES = {
    "NumPy's printing": lambda: np.set_printoptions(precision=2),
    "under another name": lambda: printing(precision=2),
    "a formatter": lambda: np.set_printoptions(formatter={"float": lambda value: "?"}),
    "NumPy's errors": lambda: np.seterr(over="raise"),
    "decimals": with_precision,
    "csv's limit": lambda: csv.field_size_limit(99),
    "an attribute": with_truncated_images,
    "an attribute of a submodule": with_few_pixels,
}


@contextlib.contextmanager
def own_settings():
    limit = restoring(csv.field_size_limit, csv.field_size_limit, 1000)
    truncated = mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    pixels = mock.patch.object(PIL.Image, "MAX_IMAGE_PIXELS", 1000)
    errors = np.errstate(over="ignore")
    with np.printoptions(precision=5), errors, decimal.localcontext(), limit, truncated, pixels:
        yield


def plain_and_loaded(source, epochs=1, loaded=None, **options):
    """Returns the texts of a plain run and of a loader's, and how many workers gave those."""
    with own_settings():
        plain = [text for _ in range(epochs) for text, _ in source()]
    with own_settings(), Loader(loaded or source, **{"workers": 2} | options) as loader:
        texts, pids = zip(*(batch for _ in range(epochs) for batch in loader), strict=True)
    return plain, list(map(str, texts)), len(set(map(int, pids)) - {os.getpid()})


@pytest.mark.parametrize("number", [2, 20])
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_that_the_source_changes_reaches_its_later_batches_and_epochs(name, number):
    source = functools.partial(changing, CHANGES[name], [number])
    with pytest.warns(ConverterWarning, match="loading changes the setting `"):
        plain, loaded, _ = plain_and_loaded(source, epochs=2)
    assert plain[number - 1] != plain[number]
    assert loaded == plain


@pytest.mark.parametrize("form", ["too quick for workers", "on a thread", "map_fn", "shards"])
@pytest.mark.parametrize("name", ["NumPy's errors", "csv's limit", "an attribute"])
def test_it_does_so_wherever_the_code_runs(name, form):
    warnings.simplefilter("ignore", ConverterWarning)
    source = functools.partial(changing, CHANGES[name], [20])
    options = {
        "too quick for workers": {"loaded": functools.partial(source, pause_s=0)},
        "on a thread": {"workers": 0, "prefetch": 2},
        "map_fn": {
            "loaded": range(40),
            "map_fn": functools.partial(changed_and_shown, CHANGES[name], [20]),
        },
        "shards": {"shards": [range(0, 40, 2), range(1, 40, 2)]},
    }
    plain, loaded, _ = plain_and_loaded(source, epochs=2, **options[form])
    assert loaded == plain


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 0, "prefetch": 2}], ids=str)
def test_the_script_has_the_sources_change_and_can_take_it_back(options):
    warnings.simplefilter("ignore", ConverterWarning)
    source = functools.partial(changing, CHANGES["NumPy's errors"], [20])
    with own_settings(), Loader(source, **options) as loader:
        assert np.geterr()["over"] == "ignore"
        first = [text for text, _ in loader]
        assert np.geterr()["over"] == "raise"
        np.seterr(over="ignore")
        assert [text for text, _ in loader] == first


def test_a_setting_that_the_loop_itself_changes_after_loading_is_seen():
    def rows():
        for number in range(40):
            batch = show()
            if batch[0] and number == 20:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            yield batch

    warnings.simplefilter("ignore", ConverterWarning)
    plain, loaded, _ = plain_and_loaded(rows, epochs=2)
    assert loaded == plain


def test_a_dataset_keeps_the_sources_change_for_its_next_epoch():
    warnings.simplefilter("ignore", ConverterWarning)
    source = functools.partial(changing, CHANGES["NumPy's errors"], [20])
    with own_settings():
        plain = [text for _ in range(2) for text, _ in source()]
    with own_settings():
        dataset = to_tf_dataset(source, workers=2)
        assert [t.decode() for _ in range(2) for t, _ in dataset.as_numpy_iterator()] == plain


def test_an_option_of_pandas_that_the_source_changes_reaches_its_later_batches():
    import pandas

    def rows():
        for number in range(40):
            if number == 20:
                pandas.options.display.precision = 2
            yield str(pandas_text()), show()[1]

    warnings.simplefilter("ignore", ConverterWarning)
    with pandas.option_context("display.precision", 6):
        plain = [text for text, _ in rows()]
    with pandas.option_context("display.precision", 6):
        assert [text for text, _ in Loader(rows(), workers=2)] == plain != plain[::-1]


@pytest.mark.parametrize("name", CHANGES)
def test_a_source_that_makes_the_same_setting_for_every_batch_stays_parallel(name):
    source = functools.partial(changing, CHANGES[name], range(40))
    plain, loaded, workers = plain_and_loaded(source, epochs=2)
    assert loaded == plain
    assert workers > 1


@pytest.mark.parametrize("name", ["NumPy's errors", "an attribute"])
def test_so_do_shards_that_each_make_it(name):
    source = functools.partial(changing, CHANGES[name], [0, 1])
    plain, loaded, workers = plain_and_loaded(source, 2, shards=[range(0, 40, 2), range(1, 40, 2)])
    assert loaded == plain
    assert workers > 1


def sets_at_its_start(change, pause_s=0.004):
    change()
    for number in range(24):
        time.sleep(pause_s)
        yield number


@pytest.mark.parametrize("name", ["NumPy's printing", "an attribute"])
def test_map_fn_has_what_the_source_sets_at_its_start_from_the_first_element(name):
    source = functools.partial(sets_at_its_start, CHANGES[name])
    plain, loaded, workers = plain_and_loaded(
        lambda: (show() for _ in source()), loaded=source, map_fn=lambda _: show()
    )
    assert loaded == plain
    assert workers > 1


def test_map_fn_is_given_what_the_source_sets_later_with_a_notice():
    source = functools.partial(changing, with_truncated_images, [10], range(150))
    warnings.simplefilter("ignore", ConverterWarning)
    with own_settings(), pytest.warns(ConverterWarning) as notices:
        seen = list(Loader(source, workers=2, map_fn=lambda *_: "True" in show()[0]))
    assert (seen[0], seen[-1]) == (False, True)
    assert any("changed while `map_fn` was running" in str(one.message) for one in notices)


def shown_and_then_changed(_):
    batch = show()
    np.set_printoptions(precision=2)
    return batch


def test_a_map_fn_that_reads_a_setting_before_it_changes_it_has_the_old_one_once():
    warnings.simplefilter("ignore", ConverterWarning)
    source = functools.partial(sets_at_its_start, int, 0)
    plain, loaded, _ = plain_and_loaded(
        lambda: map(shown_and_then_changed, source()), loaded=source, map_fn=shown_and_then_changed
    )
    assert loaded == plain
    assert plain[0] != plain[1]


def with_a_setting_until_closed():
    old = np.seterr(over="raise")
    try:
        yield from changing(int, [])
    finally:
        np.seterr(**old)


@pytest.mark.parametrize("options", [{}, {"map_fn": lambda *batch: batch}], ids=["alone", "map_fn"])
def test_a_loop_that_stops_early_leaves_no_setting_that_closing_the_source_undoes(options):
    with own_settings(), Loader(with_a_setting_until_closed, workers=2, **options) as loader:
        assert all("raise" in str(text) for text, _ in itertools.islice(loader, 20))
        assert np.geterr()["over"] == "ignore"


def with_a_file_open():
    with_truncated_images()
    with open(__file__):
        yield from changing(int, [], itertools.count())


def test_an_endless_source_that_only_holds_a_file_gives_the_script_its_setting():
    with own_settings(), Loader(with_a_file_open, workers=2) as loader:
        assert len(list(itertools.islice(loader, 20))) == 20
        assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_the_scripts_change_to_another_mode_leaves_the_one_that_the_source_holds():
    with own_settings(), Loader(with_a_setting_until_closed, workers=2) as loader:
        texts = [text for text, _ in loader if np.seterr(under="warn")]
    assert ["raise" in text for text in texts] == [True] * 40


def test_a_source_and_a_map_fn_may_want_different_values():
    def mapped(_):
        PIL.Image.MAX_IMAGE_PIXELS = 9
        return show()

    warnings.simplefilter("ignore", ConverterWarning)
    source = functools.partial(sets_at_its_start, with_few_pixels)
    plain, loaded, _ = plain_and_loaded(lambda: map(mapped, source()), loaded=source, map_fn=mapped)
    assert loaded == plain


def test_map_fn_has_a_setting_of_a_library_that_only_the_source_imports(tmp_path):
    text = """
        from tfthroughput import Loader

        def numbers():
            from PIL import ImageFile
            ImageFile.LOAD_TRUNCATED_IMAGES = True
            yield from range(12)

        def is_lenient(number):
            import PIL.ImageFile
            return PIL.ImageFile.LOAD_TRUNCATED_IMAGES

        print(sum(Loader(numbers, map_fn=is_lenient, workers=2)))
    """
    assert output_of(script(tmp_path, text)) == "12\n"


def test_the_script_keeps_its_own_context_and_handler():
    warnings.simplefilter("ignore", ConverterWarning)
    errors = []
    with own_settings(), np.errstate(divide="call", call=lambda *error: errors.append(error)):
        context, handler = decimal.getcontext(), np.geterrcall()
        for name in ("decimals", "NumPy's errors"):
            list(Loader(changing(CHANGES[name], [20]), workers=2))
        assert (context.prec, np.geterr()["over"]) == (3, "raise")
        assert decimal.getcontext() is context
        assert np.geterrcall() is handler


def test_an_attribute_of_a_module_that_a_function_imports_is_seen():
    def shown(number):
        from PIL import ImageFile

        time.sleep(0.004)
        ImageFile.LOAD_TRUNCATED_IMAGES |= number == 20
        return str(ImageFile.LOAD_TRUNCATED_IMAGES), os.getpid()

    with pytest.warns(ConverterWarning, match="the setting `PIL.ImageFile.LOAD_TRUNCATED_IMAGES`"):
        plain, loaded, _ = plain_and_loaded(lambda: (shown(number) for number in range(40)), 2)
    assert loaded == plain


def test_an_attribute_that_only_has_a_settings_name_changes_nothing():
    def rows():
        for _ in range(40):
            counts = types.SimpleNamespace()
            counts.nan = np.isnan(0.0)
            yield show()

    plain, loaded, workers = plain_and_loaded(rows)
    assert loaded == plain
    assert workers > 1


def putting_back():
    for number in range(40):
        old = np.seterr(over="raise" if number >= 20 else "warn")
        batch = show()
        np.seterr(**old)
        yield batch


def test_a_source_that_puts_the_setting_back_as_advised_is_parallel():
    plain, loaded, workers = plain_and_loaded(putting_back)
    assert loaded == plain
    assert workers > 1
