"""Loaders whose fixed part must be reused, and loaders that must be left alone."""

import linecache
import os
import sys
import types

import numpy as np
import pytest
from PIL import Image

from tests.reuse import programs
from tests.reuse.helpers import compared, hits, module_of, reusing, settle

pytestmark = pytest.mark.usefixtures("only_slow_takes_time")

REUSED = {
    "inline": """
        def load(path):
            image = slow(Image.open(path)).convert("RGB")
            pixels = np.asarray(image.resize((16, 16)))
            return np.roll(pixels, np.random.randint(16), 0)
    """,
    "a draw between the steps, and a write after them": """
        def load(path):
            image = Image.open(path)
            flip = random.random() < 0.5
            pixels = np.array(slow(image.resize((16, 16))))
            pixels[random.randrange(16)] = 0
            return pixels[:, ::-1] if flip else pixels
    """,
    "a draw before the steps": """
        def load(path):
            angle = random.uniform(0, 90)
            image = slow(Image.open(path).resize((16, 16)))
            return image.rotate(angle)
    """,
    "inside the argument of an augmenter": """
        def augment(pixels):
            pixels += np.random.randint(9, dtype=np.uint8)
            return pixels
        def load(path):
            return augment(np.array(slow(Image.open(path).resize((16, 16)))))
    """,
    "a comprehension": """
        def load(path):
            return [np.asarray(slow(Image.open(p)).reduce(9)) * random.random() for p in [path]]
    """,
    "a generator expression": """
        def load(path):
            return sum(np.asarray(slow(Image.open(p)).reduce(9)) * random.random() for p in [path])
    """,
    "a with statement that also augments": """
        def load(path):
            with Image.open(path) as image:
                small = slow(image.resize((16, 16)))
                return small.rotate(random.random())
    """,
    "the second of two files, after other statements": """
        def load(path):
            with open(path, "rb") as file, Image.open(path) as image:
                layers = [len(file.read()) * random.random(), image.size]
                print(end="")
                layers.append(np.asarray(slow(image.resize((16, 16)))))
            return layers
    """,
    "the first steps of a list of transforms": """
        STEPS = [slow, lambda x: np.array(x.resize((16, 16))), lambda x: x + random.random()]
        def load(path):
            image = Image.open(path)
            for step in STEPS:
                image = step(image)
            return image
    """,
    "the first steps of a Compose": """
        class Compose:
            def __init__(self, *steps):
                self.steps = steps
            def __call__(self, value):
                "Applies them in turn."
                for step in self.steps:
                    value = step(value)
                return value
        class Shrink:
            side = 16
            def __call__(self, image):
                return slow(image.resize((self.side, self.side)))
        def turn(image):
            return image.rotate(random.uniform(0, 90))
        prepare = Compose(Shrink(), turn, np.array)
        def load(path):
            return prepare(Image.open(path))
    """,
    "a branch that would print": """
        def load(path):
            pixels = np.array(slow(Image.open(path)))
            if pixels.ndim != 3:
                print("grey:", path)
            pixels = np.array(pixels[:9, :9])
            return pixels + random.random()
    """,
    "a check for a bad file, and bookkeeping": """
        def load(path, labels=np.zeros(2)):
            names, count = [], 0
            image = Image.open(path)
            if image is None:
                return None
            names.append(path)
            labels[0] = len(path)
            count += 1
            image = slow(image.resize((16, 16)))
            return image.rotate(random.random()), names, count
    """,
    "a helper that silences warnings": """
        import warnings
        def quietly(image):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return np.array(image)
        def load(path):
            pixels = slow(np.array(quietly(Image.open(path))[:9, :9]))
            return pixels + random.random()
    """,
    "a branch that would import an unknown library": """
        def read(path, augmenter=None):
            pixels = np.array(Image.open(path))
            if augmenter:
                import uuid
                pixels = augmenter(pixels, uuid.uuid4())
            return np.array(pixels[:9, :9])
        def load(path):
            return slow(read(path)) + random.random()
    """,
    "a palette image": """
        def load(path):
            mask = slow(Image.open(path).quantize(8)).resize((16, 16))
            return mask.rotate(random.randrange(360))
    """,
    "a row of a table": """
        import pandas as pd
        TABLE = pd.DataFrame({"side": [8, 9]})
        def load(path):
            image = slow(Image.open(path)).resize((TABLE.iloc[1]["side"], TABLE.side[0]))
            return image.rotate(random.random())
    """,
}

# Each has a costly line that looks fixed, and is not.
LEFT_ALONE = {
    "the clock": "return slow(np.load(path) + time.time_ns())",
    "a new generator": "return slow(np.load(path) + np.random.default_rng().random())",
    "the system's randomness": "return slow(np.load(path).tobytes() + os.urandom(8))",
    "a device": "return slow((np.load(path), np.fromfile('/dev/urandom', np.int64, 1)))",
    "a callback": "return slow((np.load(path), list(map(os.urandom, [8]))))",
    "the process's time": "return slow((np.load(path), getattr(time, 'monotonic_ns')()))",
}


@pytest.mark.parametrize("name", REUSED)
def test_the_fixed_part_is_reused_from_the_second_epoch(name, photos):
    counts = compared(REUSED[name], photos)
    assert sum(c.hits + c.checks for c in counts) >= 2 * len(photos)
    assert min(c.sample_bytes for c in counts if c.hits) < 1000  # After the resize, not before.


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_can_change_unseen_is_never_served(name, tmp_path):
    np.save(path := str(tmp_path / "a.npy"), np.zeros(3, np.int64))
    module = module_of(f"def load(path):\n    {LEFT_ALONE[name]}")
    with programs.eager(0), reusing(module.load):
        results = {repr(module.load(path)) for _ in range(12)}
    assert len(results) == 12


def test_a_warning_filter_that_lasts_is_set_in_every_epoch(photos):
    text = """
        import warnings
        def read(path):
            warnings.simplefilter("error")
            return slow(np.array(Image.open(path))[0, 0])
        def load(path):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pixel = slow(read(path))
                return pixel, str(warnings.filters[0][0])
    """
    module = module_of(text)
    with programs.eager(0), reusing(module.load):
        assert {module.load(photos[0])[1] for _ in range(8)} == {"error"}


@pytest.mark.parametrize("parent", ["super()", "super(Small, self)"])
def test_an_inherited_method_is_followed_to_what_it_reads(photos, parent):
    text = f"""
        class Photos:
            side, too_long_for_a_key = 8, list(range(50_000))
            def read(self, path):
                return np.array(Image.open(path).resize((self.side, self.side)))
        class Small(Photos):
            def read(self, path):
                return {parent}.read(path) // 2
        photos = Small()
        def load(path):
            return slow(photos.read(path)) * random.random()
    """
    counts = compared(text, photos, 6, lambda m, epoch: setattr(m.photos, "side", 8 + epoch // 3))
    assert sum(c.hits + c.checks for c in counts) >= 3 * len(photos)


@pytest.mark.parametrize("line", ["import knobs; gain = knobs.gain", "from knobs import gain"])
def test_a_value_that_a_function_imports_is_never_out_of_date(photos, monkeypatch, line):
    monkeypatch.setitem(sys.modules, "knobs", knobs := types.ModuleType("knobs"))
    text = f"""
        def read(path):
            if path:
                {line}
            return gain * len(Image.open(path).mode)
        def load(path):
            return slow(read(path))
    """
    module = module_of(text)
    with programs.eager(0), reusing(module.load):
        for knobs.gain in (1, 2):
            assert {module.load(photos[0]) for _ in range(6)} == {3 * knobs.gain}


@pytest.mark.parametrize(
    "read",
    [
        "from os import environ; return environ.get('GAIN')",
        "from PIL import ImageFile as files; return files.MAXBLOCK",
        "import PIL.ImageFile; return PIL.ImageFile.MAXBLOCK",
    ],
)
def test_data_that_a_function_imports_from_a_library_is_never_out_of_date(
    photos, monkeypatch, read
):
    module = module_of(
        f"def read(path): os.path.exists(path); {read}\ndef load(p): return slow(read(p))"
    )
    with programs.eager(0), reusing(module.load):
        for gain in (65536, 65537):
            monkeypatch.setenv("GAIN", str(gain))
            monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", gain)
            assert {int(module.load(photos[0])) for _ in range(6)} == {gain}


STRICT = {
    "a filter": "with warnings.catch_warnings(): warnings.simplefilter('error'); read(path)",
    "an error mode": "with np.errstate(all='raise'): read(path)",
    "a record": "with warnings.catch_warnings(record=True) as seen: "
    "warnings.simplefilter('always'); read(path); 1 / (len(seen) - 1)",
}


@pytest.mark.parametrize("name", STRICT)
def test_work_that_warns_is_not_skipped_where_the_loader_would_notice(photos, name):
    text = f"""
        import warnings
        def read(path):
            return slow(np.zeros(int(os.path.exists(path))) / 0)
        def load(path):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                print(read(path), end="")
            try:
                {STRICT[name]}
            except (ArithmeticError, RuntimeWarning):
                return "blank"
            return "fine"
    """
    module = module_of(text)
    with programs.eager(0), reusing(module.load) as session:
        assert {module.load(photos[0]) for _ in range(6)} == {"blank"}
    assert hits(session)


def test_masks_are_decoded_from_polygons_once(photos):
    pytest.importorskip("pycocotools")
    text = """
        from pycocotools import mask as coco
        def load(path):
            width, height = Image.open(path).size
            parts = coco.frPyObjects([[1, 1, 9, 2, 5, len(path) % 9 + 3]], height, width)
            return slow(coco.decode(coco.merge(parts)).sum(axis=0)) * random.random()
    """
    assert sum(c.hits + c.checks for c in compared(text, photos, epochs=5)) >= len(photos)


def test_work_on_data_in_memory_is_kept_once_it_has_repeated():
    text = """
        WAVES = np.random.default_rng(0).normal(size=(5, 64))
        def load(i):
            spectrum = slow(np.abs(np.fft.rfft(WAVES[i])))
            return spectrum * random.random()
    """
    (counts,) = [c for c in compared(text, range(5), epochs=4) if c.hits]
    assert counts.hits + counts.checks == 10


def test_results_of_drawn_inputs_take_no_room():
    module = module_of("def load(noise):\n    return slow(np.tile(noise, 10_000))")
    with reusing(module.load) as session:
        for number in range(30):
            module.load(np.float64(number))
        store = session.settings(None, {}).store
        assert sum(path.stat().st_size for path in store.parent.glob("*.sqlite*")) < 30 * 80_000


def test_a_drawn_argument_moves_the_cut_before_its_use(photos):
    text = """
        def turned(path, angle):
            image = slow(Image.open(path).resize((16, 16)))
            return slow(image.rotate(angle))
        def load(path):
            return turned(path, random.random())
    """
    assert sum(c.hits for c in compared(text, photos, epochs=6)) >= 2 * len(photos)


def test_a_loop_over_the_objects_in_a_photo_is_kept_with_the_photo(photos):
    text = """
        def read(path):
            pixels = np.array(slow(slow(slow(slow(slow(slow(Image.open(path))))))))
            return [np.array(slow(pixels[corner:, corner:][:2, :2])) for corner in (0, 4)]
        def load(path):
            return read(path)[random.randrange(2)]
    """
    (counts,) = [c for c in compared(text, photos, epochs=5) if c.hits > len(photos)]
    assert counts.sample_bytes < 1000


@pytest.mark.parametrize("size", [2, 3, None])
def test_the_unit_is_the_sample_although_batches_are_reshuffled(photos, size):
    photos = photos[:size]
    text = """
        def read(path):
            return np.asarray(slow(Image.open(path)).resize((8, 8)))
        def stack(paths):
            return np.stack([read(path) for path in paths])
        def load(paths):
            return stack(random.sample(paths, len(paths)))
    """
    assert sum(c.hits + c.checks for c in compared(text, [photos])) == 2 * len(photos)


def test_a_replaced_file_is_read_again_although_its_size_and_time_are_the_same(tmp_path):
    path = tmp_path / "a.npy"

    def write(_, epoch):
        np.save(path, np.full(4, epoch // 5))
        os.utime(path, (1e9, 1e9))

    def sometimes(module, epoch):
        if epoch in (4, 9):
            write(module, (epoch + 1) % 10)
        settle()

    write(None, 0)
    settle()
    assert compared("def load(path): return slow(np.load(path))", [path], 10, sometimes)[0].hits


def test_a_file_that_was_written_this_instant_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("tfthroughput._util.files.TICK_NS", 3600 * 10**9)
    np.save(path := tmp_path / "a.npy", np.zeros(4))
    assert not compared("def load(path): return slow(np.load(path))", [path], 5)[0].hits


def test_files_that_a_library_opens_in_c_are_followed(tmp_path):
    h5py = pytest.importorskip("h5py")
    text = """
        import h5py
        def load(path):
            with h5py.File(os.path.join(*path), "r") as file:
                return slow(file["x"][:])
    """
    module = module_of(text)
    with programs.eager(0), reusing(module.load) as session:
        for value in (1, 2):
            with h5py.File(tmp_path / "a.h5", "w") as file:
                file["x"] = [value]
            assert [module.load((str(tmp_path), "a.h5"))[0] for _ in range(4)] == [value] * 4
    assert hits(session)


def test_a_spot_check_that_differs_stops_reuse_and_warns(photos, monkeypatch):
    module = module_of("def load(path):\n    return slow(np.array(Image.open(path).rotate(9)))")
    with reusing(module.load) as session:
        for path in photos:
            module.load(path)
        # A library that starts to behave differently is beyond what any key can see.
        monkeypatch.setattr(Image.Image, "rotate", Image.Image.effect_spread)
        monkeypatch.setattr(Image.Image.rotate, "__name__", "rotate")
        results = [module.load(photos[0]).tobytes() for _ in range(4)]
        with pytest.warns(UserWarning, match=r"(?s)Reuse has stopped.*Image\.open.*0 earlier"):
            session.warn()
        session.warn()  # Once only.
    assert len(set(results)) == 4


def test_two_lambdas_on_one_line_stay_two(photos):
    text = """
        A, B = lambda p: np.array(slow(Image.open(p)))[0], lambda p: np.array(Image.open(p))[1]
        def load(path):
            return A(path), B(path)
    """
    compared(text, photos)


def test_the_counts_name_the_reused_lines(photos):
    (counts,) = [c for c in compared(REUSED["inline"], photos) if c.hits]
    lines = [linecache.getline(counts.file, line).split()[0] for line in counts.lines]
    assert lines == ["image", "pixels"]


def test_a_compose_that_is_switched_off_applies_none_of_its_steps(photos, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    text = """
        import albumentations as A, cv2
        steps = A.Compose([A.Resize(20, 24), A.HorizontalFlip()], seed=1)
        def load(path):
            return steps(image=slow(cv2.imread(path)))["image"]
    """
    counts = compared(text, photos, 4, lambda module, epoch: setattr(module.steps, "p", epoch < 1))
    assert any(site.hits for site in counts)


def test_transforms_that_a_property_shuffles_are_asked_for_once(photos):
    text = """
        class Steps:
            @property
            def order(self):
                return random.sample([lambda x: x + 1, np.square, np.negative], 3)
        steps = Steps()
        def load(path):
            pixels = slow(np.array(Image.open(path))[0, 0])
            for step in steps.order:
                pixels = step(pixels)
            return pixels
    """
    assert any(site.hits for site in compared(text, photos))
