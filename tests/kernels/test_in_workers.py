"""Stand-ins serve workers only, change no batch and no draw, and give way when they are wrong."""

import itertools
import warnings

import numpy as np
import pytest
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image
from scipy import ndimage

from tests.converter.helpers import output_of, script
from tfthroughput import Loader, explain
from tfthroughput._kernels import kernel
from tfthroughput._util import strictness

pytestmark = pytest.mark.usefixtures("warm_server")


def augmented():
    for number in itertools.count():
        turn = number % 89 + 1
        pixels = np.random.default_rng(number).integers(0, 256, (400, 500, 3), np.uint8)
        image = np.asarray(Image.fromarray(pixels).resize((200, 160), Image.BICUBIC)) / 255
        image = hsv_to_rgb(rgb_to_hsv(image) * 0.9)
        image = ndimage.gaussian_filter(ndimage.rotate(image, turn, reshape=False), (1, 1, 0))
        yield ndimage.zoom(image, (0.68, 0.68, 1), order=1)


def read_until_replaced(call, loader, batches=None):
    """The bytes of the batches until `call` is replaced, and of 20 more.

    A call is replaced once it has cost enough, so a quicker machine needs more batches.
    """
    batches, read = iter(batches or loader), []
    for batch in itertools.islice(batches, 5000):
        read.append(batch.tobytes())
        if call in loader._epochs.pipeline.status().quicker_calls:
            return read + [batch.tobytes() for batch in itertools.islice(batches, 20)]
    pytest.fail(f"{call} was never replaced")


def first(count, batches):
    return [batch.tobytes() for batch in itertools.islice(batches, count)]


def test_batches_are_those_of_plain_code_and_this_process_keeps_its_libraries():
    with Loader(augmented(), workers=2) as loader:
        read = read_until_replaced("scipy.ndimage.rotate", loader)
    assert read == first(len(read), augmented())
    assert rgb_to_hsv.__code__.co_filename.endswith("colors.py")
    assert not isinstance(ndimage._nd_image.zoom_shift, kernel.Kernel)


def test_explain_names_the_calls():
    text = str(explain(augmented()))
    names = text.partition("Replaced by quicker calls with the same bytes: ")[2].rstrip(".")
    assert names.split(", ") == [
        "PIL.Image.resize",
        "matplotlib.colors.hsv_to_rgb",
        "matplotlib.colors.rgb_to_hsv",
        "scipy.ndimage.gaussian_filter",
        "scipy.ndimage.rotate",
        "scipy.ndimage.zoom",
    ]


def test_compiling_in_the_middle_of_a_batch_changes_no_draw_and_logs_nothing(tmp_path):
    text = """
        import hashlib, logging, os, random, sys, numpy as np
        from matplotlib.colors import rgb_to_hsv
        from tfthroughput import Loader

        def batches():
            for _ in range(120):
                colours = rgb_to_hsv(np.random.rand(300, 300, 3))
                yield colours[::9] * random.random() * np.random.default_rng().random()

        logging.basicConfig(level=logging.DEBUG)
        logging.getLogger("tfthroughput").setLevel(logging.ERROR)
        with Loader(batches(), workers=2, seed=1) as loader:
            print(hashlib.md5(np.stack(list(loader))).hexdigest())
    """
    compiling = output_of(script(tmp_path, text, NUMBA_CACHE_DIR=str(tmp_path / "compiled")))
    assert list((tmp_path / "compiled").rglob("*.nbc"))
    assert compiling == output_of(script(tmp_path, text, NUMBA_DISABLE_JIT="1"))
    assert len(compiling.split()) == 1


def test_the_report_names_the_calls_and_advises_no_other(tmp_path):
    from tfthroughput import watch

    def batches():
        for number in itertools.count():
            yield rgb_to_hsv(np.full((400, 400, 3), number % 60 / 60))[0, 0]

    with Loader(batches(), workers=1) as loader:
        watched = watch(loader, log_dir=tmp_path, verbose=0)
        read_until_replaced("matplotlib.colors.rgb_to_hsv", loader, watched)
    assert "same bytes: matplotlib.colors.rgb_to_hsv." in str(watched.report)
    assert "cv2" not in str(watched.report)


def test_mel_spectrograms_are_librosas_and_each_caller_gets_a_table_of_its_own():
    librosa = pytest.importorskip("librosa")

    def spectrograms():
        for number in itertools.count():
            table = librosa.filters.mel(sr=16000, n_fft=4096, n_mels=128 + number % 2)
            table *= 2
            yield table[:128].sum(axis=1)

    with Loader(spectrograms(), workers=1) as loader:
        read = read_until_replaced("librosa.filters.mel", loader)
    assert read == first(len(read), spectrograms())


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_normalised_images_are_albumentationss():
    step = pytest.importorskip("albumentations").Normalize()

    def images():
        for number in itertools.count():
            pixels = np.random.default_rng(number).integers(0, 256, (90, 70, 3), np.uint8)
            yield step(image=pixels)["image"]

    with Loader(images(), workers=2) as loader:
        read = read_until_replaced("albucore.functions.normalize", loader)
    assert read == first(len(read), images())


def test_windows_are_librosas():
    librosa = pytest.importorskip("librosa")

    def spectra():
        for number in itertools.count():
            wave, name = np.random.default_rng(number).random(6000), ["hann", "hamming"][number % 2]
            yield librosa.stft(wave, n_fft=256 << number % 3, window=name).ravel()[:999]

    with Loader(spectra(), workers=1) as loader:
        read = read_until_replaced("librosa.filters.get_window", loader)
    assert read == first(len(read), spectra())


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(kernel, "policy", kernel.Policy(patience_s=0.0))
    strictness.begin()


@pytest.mark.usefixtures("at_once")
def test_a_stand_in_that_differs_from_the_installed_library_is_never_used():
    nearly = kernel.Kernel("numpy", np.sqrt, lambda x: np.nextafter(np.sqrt(x), 0))
    assert [nearly(np.array([4.0])).tolist() for _ in range(5)] == [[2.0]] * 5


@pytest.mark.usefixtures("at_once")
def test_each_kind_of_arguments_is_checked_before_it_is_served():
    in_float64 = kernel.Kernel("numpy", np.sqrt, lambda x: np.sqrt(x.astype("f8")))
    assert [in_float64(np.ones(1)).dtype for _ in range(9)] == ["f8"] * 9
    assert in_float64(np.ones(1, "f4")).dtype == "f4"


@pytest.mark.usefixtures("at_once")
def test_a_library_that_changes_later_is_noticed():
    factor = [1.0]
    scaled = kernel.Kernel("numpy", lambda x: x * factor[0], lambda x: x * 1.0)
    scaled(np.ones(1)), scaled(np.ones(1))
    factor[0] = 2.0
    assert [scaled(np.ones(1))[0] for _ in range(250)][-50:] == [2.0] * 50


@pytest.mark.usefixtures("at_once")
def test_the_library_does_a_call_whose_warning_would_be_noticed():
    inverse = kernel.Kernel("numpy", np.reciprocal, np.reciprocal)
    for _ in range(3):
        inverse(np.ones(1))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        inverse(np.zeros(1))
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        inverse(np.zeros(1))
    with pytest.warns(RuntimeWarning) as seen:
        inverse(np.zeros(1))
    assert len(seen) == 1


@pytest.mark.usefixtures("at_once")
def test_a_stand_in_that_keeps_declining_is_seldom_asked_until_it_serves_again():
    asked = []

    def quick(x):
        asked.append(len(x))
        return np.sqrt(x) if len(x) > 1 else None

    root = kernel.Kernel("numpy", np.sqrt, quick)
    for size in [1] * 2000 + [2] * 100:
        assert root(np.full(size, 4.0)).tolist() == [2.0] * size
    assert asked.count(1) < 200
    assert asked.count(2) > 80


def test_a_damaged_photo_fails_as_it_does_in_plain_code(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
    Image.fromarray(pixels).save(whole := tmp_path / "whole.jpg")
    (cut := tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:50_000])

    def photos():
        for path in [whole] * 60 + [cut]:
            yield np.asarray(Image.open(path).resize((300, 200)))

    with Loader(photos(), workers=1) as loader, pytest.raises(OSError, match="truncated"):
        list(loader)
