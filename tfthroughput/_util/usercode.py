"""Tells the user's code from libraries, so that messages name a line the user can edit."""

import functools
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# The demo's generator stands in for a user's script.
_EXAMPLES = os.path.join(_OURS, "demo") + os.sep
# Found on import: before Python 3.12, `sysconfig` fails if two threads are its first users.
_LIBRARY_ROOTS = tuple(
    os.path.realpath(root) + os.sep
    for root in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def is_own_file(path: str) -> bool:
    """Whether `path` is part of this package's machinery."""
    return path.startswith(_OURS) and not path.startswith(_EXAMPLES)


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether `path` is neither the standard library, an installed package nor this one."""
    if path.startswith(_OURS):
        return path.startswith(_EXAMPLES)
    if path.startswith(("<frozen", "<string>")) or "__autograph_generated_file" in path:
        return False
    if "site-packages" in path or "dist-packages" in path:
        return False
    return path.startswith("<") or not os.path.realpath(path).startswith(_LIBRARY_ROOTS)


def short_name(path: str) -> str:
    """What a message calls a file. A notebook's cells have made-up paths that tell nothing."""
    if re.search(r"ipykernel_\d+[\\/]\d+\.py$|^<ipython-input-", path):
        return "cell"
    return re.split(r"[\\/]", path)[-1]


def place(path: str, line: int) -> str:
    """What a message calls a line. A notebook's cell has its number, while the kernel knows it."""
    if (name := short_name(path)) != "cell":
        return f"{name}:{line}"
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(path)
    return f"notebook cell{f' [{number}]' if number else ''}, line {line}"


def main_thread_frames() -> Iterator[FrameType]:
    """What the main thread is in the middle of, innermost first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line(frame: FrameType | None) -> tuple[str, int] | None:
    """The file and line of the innermost frame that runs the user's code."""
    while frame is not None:
        if is_user_file(frame.f_code.co_filename) and frame.f_lineno:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


# Packages whose module-level state is taken to be no part of any source's data.
_WELL_KNOWN = frozenset(
    """
    absl albumentations audioread av cloudpickle cv2 dask decord google h5py imageio imgaug jax
    jaxlib joblib keras keras_preprocessing librosa llvmlite lmdb matplotlib ml_dtypes netCDF4
    nibabel nltk numba numpy openslide pandas PIL polars psutil pyarrow pycocotools pydicom
    pytest _pytest rasterio requests rich scipy shapely SimpleITK skimage sklearn soundfile tables
    tensorflow tf_keras tifffile tokenizers torch torchaudio torchvision tqdm transformers urllib3
    xarray yaml zarr
    """.split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=4096)
def is_library(module: str | None) -> bool:
    """Whether a module belongs to Python, to a well-known package or to this one."""
    package = (module or "").partition(".")[0]
    if package == "tfthroughput":
        return not (module or "").startswith(("tfthroughput.demo", "tfthroughput._state.loops"))
    if package in sys.stdlib_module_names and package != "__main__":
        file = getattr(sys.modules.get(package), "__file__", None)
        return not (file and is_user_file(file))
    return package in _WELL_KNOWN


def is_called_from(modules: tuple[str, ...]) -> bool:
    """Whether this thread's stack has a frame of a module whose name starts with one of these."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(modules):
            return True
        frame = frame.f_back
    return False
