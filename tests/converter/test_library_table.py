"""Each row of the table of library facts, against the real library."""

import functools
import importlib
import importlib.util
import pickle
import sys

import numpy as np
import pytest

from tfthroughput._core import seeding
from tfthroughput._state import settings
from tfthroughput._util.libraries import LIBRARIES
from tfthroughput._util.usercode import is_library

# These are there only on other systems, or in other versions.
ELSEWHERE = {"nt", "keras.src.backend_config", "posix" if sys.platform == "win32" else "nt"}
ELSEWHERE |= {"_py_warnings"} - sys.stdlib_module_names
KERAS_HOMES = {"keras": "keras.utils", "tf_keras": "tf_keras.utils"}
INSTALLED = [name for name in LIBRARIES if importlib.util.find_spec(name)]


def has(module, path):
    """A call may be a function or a method."""
    owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
    paths = (functools.reduce(lambda o, n: getattr(o, n, None), path.split("."), o) for o in owners)
    return any(found is not None for found in paths)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.keeps_processes
@pytest.mark.parametrize("package", INSTALLED)
def test_a_row_names_only_what_its_library_has(package):
    row = LIBRARIES[package]
    assert is_library(package)
    for module in row.pure_modules.split():
        importlib.import_module(module)
    for module, names in (*row.pure_calls.items(), *row.readers.items()):
        if module not in ELSEWHERE:
            loaded = importlib.import_module(KERAS_HOMES.get(module, module))
            assert [name for name in names.split() if not has(loaded, name)] == []
    for setting in row.settings:
        if setting.module not in ELSEWHERE and not setting.is_minor:
            module = importlib.import_module(setting.module)
            before = pickle.dumps(setting.get(module))
            setting.set(module, pickle.loads(before))
            assert pickle.dumps(setting.get(module)) == before
    for module, path in row.registries:
        assert isinstance(settings._registry(module, path), dict)


DRAWS = {
    "cv2": lambda cv2: cv2.randu(np.zeros(4), 0, 1),
    "tensorflow": lambda tf: tf.random.uniform([4]),
    "torch": lambda torch: torch.rand(4),
}


@pytest.mark.parametrize("package", DRAWS)
def test_a_rows_seed_fixes_the_librarys_own_stream(package):
    library = pytest.importorskip(package)

    def drawn(seed):
        LIBRARIES[package].stream.seed(library, seed)
        return np.array(DRAWS[package](library)).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    for draws in (False, True):
        seeding.seed_libraries(lambda: 1, [package])
        if draws:
            DRAWS[package](library)
        assert seeding.have_libraries_drawn([package]) == draws


def test_a_package_installed_in_a_folder_of_the_users_is_still_a_library(tmp_path, monkeypatch):
    for place in ("copied", "installed"):
        (tmp_path / place / "zarr").mkdir(parents=True)
        (tmp_path / place / "zarr" / "__init__.py").touch()
    (tmp_path / "installed" / "zarr-1.dist-info").mkdir()
    (tmp_path / "installed" / "zarr-1.dist-info" / "RECORD").write_text("zarr/__init__.py,,0\n")
    monkeypatch.delitem(sys.modules, "zarr", raising=False)
    for place in ("copied", "installed"):
        monkeypatch.syspath_prepend(tmp_path / place)
        assert is_library("zarr") == (place == "installed")
