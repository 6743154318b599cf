"""The option itself, with real workers."""

import functools
import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.reuse import helpers
from tests.reuse.helpers import settle
from tfthroughput import Loader, explain

pytestmark = pytest.mark.usefixtures("warm_server")

# Workers read real clocks, and the first look-up of a busy one takes milliseconds.
module_of = functools.partial(helpers.module_of, slow_s=0.025)

SOURCES = """
def read(path, side=16):
    with open(path, "rb") as file:
        return np.array(slow(Image.open(file).resize((side, side))))

def endless(paths):
    position = 0
    while True:
        images, labels = [], []
        for _ in range(3):
            if position == 0:
                random.shuffle(paths)
            image = Image.open(paths[position])
            labels.append(len(paths[position]))
            position = (position + 1) % len(paths)
            image = slow(image.resize((16, 16)))
            images.append(np.asarray(image.rotate(random.uniform(0, 90))))
        yield np.stack(images), labels

class Indexed:
    def __init__(self, paths):
        self.paths, self.side = list(paths), 16
    def __len__(self):
        return 2
    def __getitem__(self, index):
        batch = np.stack([read(path, self.side) for path in self.paths[3 * index : 3 * index + 3]])
        return batch + np.random.rand(), index
    def on_epoch_end(self):
        np.random.shuffle(self.paths)

def shard(paths):
    for path in paths:
        yield read(path) + np.random.rand(), 0

def augmented(number):
    pixels = read(PATHS[number])
    pixels[random.randrange(16)] = 0
    return pixels, number
"""
WAYS = {
    "endless": lambda m: Loader(m.endless(list(m.PATHS)), **m.OPTIONS),
    "indexed": lambda m: Loader(m.Indexed(m.PATHS), **m.OPTIONS),
    "sharded": lambda m: Loader(m.shard, shards=[m.PATHS[:3], m.PATHS[3:]], **m.OPTIONS),
    "map_fn": lambda m: Loader(range(6), map_fn=m.augmented, **m.OPTIONS),
}


def epochs(loader, count):
    return [
        [np.asarray(part).tobytes() for part in element]
        for _ in range(count)
        for element in itertools.islice(loader, 8)
    ]


def status(loader):
    return loader._epochs.pipeline.status().reuse


@pytest.mark.filterwarnings("ignore:.*starts from its beginning")
@pytest.mark.parametrize("way", WAYS)
def test_batches_are_those_of_the_same_seed_without_reuse(way, photos):
    results = []
    for reuse in (False, True):
        options = {"workers": 2, "seed": 1, "reuse": reuse}
        with WAYS[way](module_of(SOURCES, PATHS=photos, OPTIONS=options)) as loader:
            results.append(epochs(loader, 4))
            assert status(loader).hits >= len(photos) if reuse else status(loader) is None
    assert results[0] == results[1]


def test_a_setting_or_a_function_that_changes_between_epochs_is_seen(photos):
    module = module_of(SOURCES)
    source = module.Indexed(photos)
    with Loader(source, workers=2, reuse=True) as loader:
        epochs(loader, 3)
        source.side = 8
        assert {images.shape for images, _ in loader} == {(3, 8, 8, 3)}
        module.slow = module_of("def dark(image):\n    return image.point(lambda _: 0)").dark
        assert all(images.max() < 1 for images, _ in loader)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's maps")
def test_a_file_that_the_script_writes_through_a_map_is_read_again(tmp_path):
    text = """
        def targets():
            for row in range(4):
                yield int(slow(np.load(PATH))[row])
    """
    table = np.lib.format.open_memmap(path := str(tmp_path / "targets.npy"), "w+", "i8", (4,))
    with Loader(module_of(text, PATH=path).targets, workers=2, reuse=True) as loader:
        for epoch in range(5):
            assert list(loader) == [epoch] * 4
            table += 1
            settle()


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_the_order_of_a_columns_categories_counts(photos):
    text = """
        def encode(path, column):
            return int(slow(Image.open(path)).width * 0 + column.cat.codes[0])

        def codes():
            for path in PATHS:
                yield encode(path, COLUMN)
    """
    module = module_of(text, PATHS=photos, COLUMN=pd.Series(["a", "b"], dtype="category"))
    with Loader(module.codes, workers=2, reuse=True) as loader:
        assert [*loader, *loader, *loader] == [0] * 18
        module.COLUMN = module.COLUMN.cat.reorder_categories(["b", "a"])
        assert list(loader) == [1] * 6


def test_work_before_the_loop_is_reused_without_costing_the_workers(photos):
    text = """
        def source(paths):
            side = len(slow(np.array(Image.open(paths[0])))) // 10
            for path in paths * 3:
                yield slow(np.array(Image.open(path).resize((side, side)))) + slow(random.random())
    """
    module = module_of(text)
    with Loader(module.source(photos), workers=2, reuse=True) as loader:
        assert len(list(loader)) == 18
        assert loader._epochs.pipeline.status().strategy == "rewritten"


def test_a_setting_that_the_source_changes_is_part_of_the_key(photos):
    text = """
        def describe(path):
            return slow(str(np.array(Image.open(path))[0, :2, 0] / 7))
        def batches(paths):
            for digits in (2, 2, 2, 2, 5, 5):
                np.set_printoptions(precision=digits)
                for path in paths:
                    yield describe(path)
    """
    with np.printoptions():
        expected = list(module_of(text).batches(photos))
    with np.printoptions(), Loader(module_of(text).batches(photos), reuse=True) as loader:
        assert list(loader) == expected
        assert status(loader).hits


def test_a_later_loader_starts_from_the_folder(photos, tmp_path):
    for is_later in (False, True):
        with Loader(module_of(SOURCES).Indexed(photos), reuse=tmp_path / "my store") as loader:
            epochs(loader, 1)
            assert bool(status(loader).hits) == is_later


def test_explain_marks_the_lines_with_their_time_and_size(photos, tmp_path):
    plan = explain(module_of(SOURCES).endless(photos), reuse=tmp_path / "store")
    marked = [line.split(maxsplit=2)[2] for line in str(plan).splitlines() if "  reused" in line]
    assert marked == ["image = Image.open(paths[position])", "image = slow(image.resize((16, 16)))"]
    assert " ms and keeps 8" in str(plan) and "bytes for each sample" in plan._repr_html_()
    assert not (tmp_path / "store").exists()


def test_a_source_that_runs_in_this_process_is_told_that_it_gains_nothing(photos):
    with pytest.warns(UserWarning, match="`reuse` has no effect"):
        Loader(module_of(SOURCES).Indexed(photos), workers=0, reuse=True).close()


def test_a_result_that_changes_unseen_stops_reuse_with_a_warning(tmp_path):
    h5py = pytest.importorskip("h5py")

    def write(value):
        with h5py.File(tmp_path / "linked.h5", "w") as file:
            file["x"] = [value]

    write(1)
    with h5py.File(tmp_path / "index.h5", "w") as file:
        file["x"] = h5py.ExternalLink(str(tmp_path / "linked.h5"), "x")
    settle()
    text = """
        import h5py
        def source(path):
            for _ in range(1):
                with h5py.File(path, "r") as file:
                    x = slow(file["x"][:])
                yield x
    """
    source = functools.partial(module_of(text).source, str(tmp_path / "index.h5"))
    with Loader(source, workers=1, reuse=True) as loader:
        assert [x[0] for x in loader] == [1]
        write(2)
        with pytest.warns(UserWarning, match=r"(?s)Reuse has stopped.*h5py\.File"):
            assert [x[0] for _ in range(5) for x in loader] == [2] * 5


COMPOSED = """
import albumentations as A, cv2
def batches(paths, steps):
    for path in paths:
        image = slow(cv2.imread(path))
        mask = image[..., 0] // 100
        done = steps(image=image, mask=mask)
        yield done["image"], done["mask"]
"""


@pytest.mark.parametrize(
    ("first", "is_kept"),
    [
        ("A.Resize(20, 24)", True),
        ("A.LongestMaxSize(30), A.PadIfNeeded(32, 32), A.CenterCrop(20, 24)", True),
        ("A.SmallestMaxSize(30), A.Crop(0, 0, 24, 20)", True),
        ("A.LongestMaxSize([30, 40, 50]), A.Resize(20, 24)", False),
        ("A.PadIfNeeded(99, 99, position='random'), A.Resize(20, 24)", False),
        ("A.Resize(20, 24, p=0.5)", False),
    ],
)
def test_the_fixed_first_steps_of_albumentations(first, is_kept, photos, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    module = module_of(COMPOSED)

    def epochs(reuse):
        steps = eval(f"A.Compose([{first}, A.Rotate(p=0.8)], seed=1)", vars(module))
        source = functools.partial(module.batches, photos, steps)
        with Loader(source, workers=1, seed=1, reuse=reuse) as loader:
            batches = [helpers.frozen(list(loader)) for _ in range(3)]
            steps.transforms[0].interpolation = 0
            batches.append(helpers.frozen(list(loader)))
            return batches, reuse and loader._epochs.pipeline.reuse.counts()

    batches, counts = epochs(reuse=True)
    assert batches == epochs(reuse=False)[0]
    assert any(site.hits and site.sample_bytes < 3000 for site in counts) == is_kept


def test_an_image_that_stays_open_across_a_yield(photos):
    module = module_of("""
        def batches(paths):
            for path in paths:
                with Image.open(path) as image:
                    pixels = np.asarray(slow(image.resize((16, 16))))
                    yield pixels * np.random.rand()
    """)

    def epochs(reuse):
        source = functools.partial(module.batches, photos)
        with Loader(source, workers=2, seed=1, reuse=reuse) as loader:
            batches = [helpers.frozen(list(loader)) for _ in range(3)]
            return batches, reuse and helpers.hits(loader._epochs.pipeline.reuse)

    batches, hits = epochs(reuse=True)
    assert batches == epochs(reuse=False)[0]
    assert hits >= len(photos)


LETTERED = """
from PIL import ImageDraw, ImageFont

def letters(font, size):
    image = Image.new("L", (48, 48))
    ImageDraw.Draw(image).text((0, 0), "abc", 255, ImageFont.truetype(font, size))
    return slow(np.array(image))

def lettered(font):
    for size in range(20, 24):
        yield letters(font, size)

def square(size):
    mask = Image.new("1", (48, 48))
    ImageDraw.Draw(mask).rectangle((0, 0, size, size), fill=1)
    return slow(mask)

def masks():
    for size in range(20, 24):
        mask = square(size)
        yield mask.transpose(random.randrange(2)).getextrema()
"""


def test_a_font_that_is_replaced_shows(tmp_path):
    fonts = Path(pytest.importorskip("matplotlib").get_data_path(), "fonts", "ttf")
    source = functools.partial(module_of(LETTERED).lettered, str(font := tmp_path / "font.ttf"))
    shutil.copy(fonts / "DejaVuSans.ttf", font)
    with Loader(source, workers=2, reuse=True) as loader:
        for epoch in range(5):
            if epoch == 4:
                shutil.copy(fonts / "cmr10.ttf", font)
            assert np.array_equal(list(loader), list(source()))


def test_a_mask_of_one_bit_keeps_the_values_that_were_drawn_on_it():
    masks = module_of(LETTERED).masks
    with Loader(masks, workers=2, reuse=True) as loader:
        assert [list(loader) for _ in range(4)] == [list(masks())] * 4
