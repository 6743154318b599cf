"""What is known about each library, in one table.

A package with a row is trusted to keep no data in its modules, so the state graph stops at it. Any
other is read like the user's own code. The row for `builtins` speaks for the standard library.
"""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfthroughput._util import library_settings as helpers


class Opens(enum.Enum):
    """How a library opens the files that it reads."""

    THROUGH_PYTHON = enum.auto()  # Audit events show them, but for its `unseen_calls`.
    THROUGH_READERS = enum.auto()  # From C, and only in its `readers`.
    UNSEEN = enum.auto()


class Setting(NamedTuple):
    """A setting that is not a public attribute of its module. Both functions get that module.

    Data may depend on one that has `setters`, and code that has one of those names may change it.
    No batch is loaded again for a change to a minor one.
    """

    module: str
    name: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    is_per_thread: bool = False
    setters: str = ""
    is_minor: bool = False

    def set_by(self, names: str) -> "Setting":
        return self._replace(setters=names)


class Stream(NamedTuple):
    """A random stream that a library keeps to itself. Both functions get its package."""

    seed: Callable[[Any, int], object]
    draw: Callable[[Any], object]


def _attribute(module: str, name: str) -> Setting:
    return Setting(module, name, lambda m: vars(m)[name], lambda m, v: setattr(m, name, v))


def _of_keras(*modules: str) -> tuple[Setting, ...]:
    names = ("_FLOATX", "_EPSILON", "_IMAGE_DATA_FORMAT")
    return tuple(_attribute(m, n).set_by(f"set{n.lower()}") for m in modules for n in names)


def _calls(module: str, getter: str, setter: str, is_per_thread: bool = False) -> Setting:
    """Returns a setting that one function gets, and another takes as its argument or keywords."""

    def set_value(owner: Any, value: Any) -> None:
        function = getattr(owner, setter)
        function(**value) if isinstance(value, dict) else function(value)

    return Setting(module, getter, lambda m: getattr(m, getter)(), set_value, is_per_thread, setter)


@dataclass(frozen=True)
class Library:
    """One row. Lists of names are strings, with spaces between the names.

    Attributes:
        pure_modules: Modules in which a call's result follows from its arguments and its files.
        pure_calls: For other modules, the only calls of which that is true.
        fixed_transforms: By package, the steps of a `Compose` that are worth keeping.
        readers: By module, the calls that open their first argument from C.
        unseen_calls: Calls that open files from C, and that cannot be wrapped.
        settings: Those that workers must be sent, beyond the modules' public attributes.
        registries: Dicts to which a script adds functions of its own, as (module, attributes).
        stream: Its own random stream.
        reads_on_indexing: Whether its arrays stay on disk, so that `data[i]` loads.
        has_public_settings: Whether a script may set the public attributes of its modules.
        is_framework: Whether its layers, variables and sessions must stay in their process.
        is_inert: Whether its objects hold nothing that a batch can depend on.
        copies_generators: Whether its objects draw only from copies of the random generators that
            they hold. Such a generator stands for a seed, on which a split of the data may depend.
        seeds_alike: Whether it gives one seed to unlike objects, such as all in a `Compose`.
    """

    pure_modules: str = ""
    pure_calls: Mapping[str, str] = field(default_factory=dict)
    fixed_transforms: Mapping[str, str] = field(default_factory=dict)
    opens: Opens = Opens.UNSEEN
    readers: Mapping[str, str] = field(default_factory=dict)
    unseen_calls: str = ""
    settings: tuple[Setting, ...] = ()
    registries: tuple[tuple[str, str], ...] = ()
    stream: Stream | None = None
    reads_on_indexing: bool = False
    has_public_settings: bool = True
    is_framework: bool = False
    is_inert: bool = False
    copies_generators: bool = False
    seeds_alike: bool = False


_OF_TORCH = Stream(
    lambda _, number: sys.modules["torch"].default_generator.manual_seed(number),
    lambda _: sys.modules["torch"].randint(1 << 62, (), device="cpu").item(),
)
_BY_PYTHON = Opens.THROUGH_PYTHON
_PATHS = "basename commonpath dirname isabs join normcase normpath split splitext"
_FILE_TESTS = "exists getsize isdir isfile"
_WARNING_FILTERS = "catch_warnings filterwarnings simplefilter"  # `_reuse.effects` says when.
_KERAS_IMAGES = "load_img img_to_array array_to_img to_categorical"
_TENSORFLOW = "tensorflow.python"

LIBRARIES: dict[str, Library] = {
    "builtins": Library(
        pure_modules="""
            _bisect _bz2 _codecs _collections _csv _functools _hashlib _heapq _io _json _lzma
            _operator _pickle _struct base64 binascii bisect bz2 cmath codecs collections colorsys
            copy csv fractions functools gzip hashlib heapq io itertools json lzma math operator
            pickle re string struct tarfile unicodedata wave xml.etree zipfile zlib
        """,
        pure_calls={
            "builtins": """
                abs all any bin bool bytearray bytes callable chr complex dict divmod enumerate
                filter float format frozenset getattr hasattr hex int isinstance issubclass iter len
                list map max memoryview min next oct open ord pow range reversed round set slice
                sorted str sum super tuple type zip
            """,
            "time": "sleep",
            "warnings": _WARNING_FILTERS,
            "_py_warnings": _WARNING_FILTERS,
            "posix": "fspath listdir",
            "nt": "fspath listdir _path_exists _path_isdir _path_isfile",
            "posixpath": _PATHS,
            "ntpath": _PATHS,
            "genericpath": _FILE_TESTS,
            "pathlib": """
                exists is_dir is_file Path PosixPath PurePath WindowsPath as_posix joinpath open
                read_bytes read_text relative_to with_name with_stem with_suffix
            """,
        },
        opens=_BY_PYTHON,
        unseen_calls="popen system",
        settings=(
            _calls("csv", "field_size_limit", "field_size_limit"),
            Setting("csv", "dialects", helpers.csv_dialects, helpers.register_csv_dialects).set_by(
                "register_dialect"
            ),
            _calls("calendar", "firstweekday", "setfirstweekday"),
            Setting(
                "decimal", "getcontext", helpers.decimal_context, helpers.set_decimal_context, True
            ).set_by("getcontext setcontext"),
            Setting("locale", "locale", helpers.locale_names, helpers.set_locale_names).set_by(
                "setlocale"
            ),
            Setting("logging", "levels", helpers.log_levels, helpers.set_log_levels),
            Setting("logging", "off", lambda m: m.root.manager.disable, lambda m, v: m.disable(v)),
            Setting("logging", "warnings", helpers.logs_warnings, helpers.log_warnings),
            Setting("mimetypes", "types", helpers.latest_mime_types, helpers.add_mime_types),
            _calls("socket", "getdefaulttimeout", "setdefaulttimeout"),
            _calls("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
            Setting("sys", "recursion", lambda m: m.getrecursionlimit(), helpers.allow_recursion),
            Setting("time", "zone", lambda m: m.tzname, lambda m, _: getattr(m, "tzset", bool)()),
            Setting("warnings", "raising", helpers.raising_filters, helpers.set_filters),
            Setting(
                "warnings", "filters", helpers.named_filters, helpers.set_filters, is_minor=True
            ),
            _attribute("xml.etree.ElementTree", "_namespace_map"),
        ),
        registries=(("sqlite3", "converters"), ("sqlite3", "adapters")),
    ),
    "_cffi_backend": Library(is_inert=True),  # What its C code keeps, the replay audit sees.
    "absl": Library(opens=_BY_PYTHON, has_public_settings=False),
    "albumentations": Library(
        seeds_alike=True,
        opens=_BY_PYTHON,
        fixed_transforms={
            "albumentations": "CenterCrop Crop LongestMaxSize PadIfNeeded Resize SmallestMaxSize"
        },
    ),
    "cv2": Library(
        pure_modules="cv2",
        opens=Opens.THROUGH_READERS,
        readers={"cv2": "imread imreadmulti imreadanimation imreadWithMetadata imcount"},
        unseen_calls="CascadeClassifier FileStorage dnn haveImageReader",
        settings=(_calls("cv2", "useOptimized", "setUseOptimized"),),
        stream=Stream(
            lambda cv2, number: cv2.setRNGSeed(number),
            lambda cv2: cv2.randu(sys.modules["numpy"].zeros(1), 0, 1).item(),
        ),
    ),
    "datasets": Library(copies_generators=True),
    "h5py": Library(
        pure_modules="h5py",
        opens=Opens.THROUGH_READERS,
        readers={"h5py": "File.__init__"},
        settings=(Setting("h5py", "filters", helpers.hdf5_plugins, helpers.import_all),),
        reads_on_indexing=True,
    ),
    "imageio": Library(pure_modules="imageio"),
    "imgaug": Library(
        opens=_BY_PYTHON,
        stream=Stream(
            lambda imgaug, number: imgaug.seed(number),
            lambda imgaug: imgaug.random.get_global_rng().uniform(),
        ),
    ),
    "jax": Library(
        opens=_BY_PYTHON,
        settings=(
            Setting(
                "jax",
                "x64",
                lambda jax: jax.config.jax_enable_x64,
                lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
            ),
        ),
        has_public_settings=False,
    ),
    "keras": Library(
        pure_calls={"keras": _KERAS_IMAGES},
        opens=_BY_PYTHON,
        settings=_of_keras("keras.src.backend.config", "keras.src.backend_config"),
        has_public_settings=False,
        is_framework=True,
    ),
    "keras_preprocessing": Library(
        pure_calls={"keras_preprocessing": _KERAS_IMAGES}, opens=_BY_PYTHON
    ),
    "librosa": Library(pure_modules="librosa"),
    "lmdb": Library(readers={"lmdb": "open"}),
    "matplotlib": Library(
        pure_modules="matplotlib.colors",
        pure_calls={"matplotlib.image": "imread", "matplotlib.pyplot": "imread"},
        opens=_BY_PYTHON,
        settings=(
            Setting("matplotlib", "rcParams", helpers.plot_style, helpers.set_plot_style).set_by(
                "rcParams rc style"
            ),
        ),
    ),
    "nibabel": Library(pure_modules="nibabel"),
    "nltk": Library(settings=(_attribute("nltk.data", "path"),)),
    "numba": Library(has_public_settings=False, is_inert=True),
    "numpy": Library(
        pure_modules="numpy",
        opens=_BY_PYTHON,
        settings=(
            _calls("numpy", "geterrcall", "seterrcall", is_per_thread=True).set_by(""),
            Setting(
                "numpy", "errors", lambda m: m.geterr(), helpers.set_error_modes, True, "seterr"
            ),
            _calls("numpy", "get_printoptions", "set_printoptions", is_per_thread=True),
        ),
    ),
    "pandas": Library(
        pure_modules="pandas",
        opens=_BY_PYTHON,
        unseen_calls="HDFStore read_feather read_hdf read_orc read_parquet",
        settings=(
            Setting("pandas", "options", helpers.pandas_options, helpers.set_options).set_by(
                "set_option reset_option display"
            ),
            Setting(
                "pandas",
                "float_format",
                lambda pandas: pandas.get_option("display.float_format"),
                lambda pandas, function: pandas.set_option("display.float_format", function),
                setters="set_option reset_option display",
            ),
        ),
    ),
    "PIL": Library(
        pure_modules="PIL",
        opens=_BY_PYTHON,
        unseen_calls="FreeTypeFont ImageCms truetype",
        settings=(Setting("PIL.Image", "plugins", helpers.image_plugins, helpers.add_plugins),),
    ),
    "pyarrow": Library(
        readers={
            "pyarrow": "memory_map input_stream",
            "pyarrow.csv": "read_csv open_csv",
            "pyarrow.feather": "read_table read_feather",
            "pyarrow.json": "read_json",
            "pyarrow.parquet": "ParquetFile.__init__ ParquetDataset.__init__",
        }
    ),
    "pycocotools": Library(
        pure_calls={
            "pycocotools.mask": "area decode encode toBbox",
            "pycocotools._mask": "frPyObjects iou merge",
        },
        opens=_BY_PYTHON,
    ),
    "pydicom": Library(pure_modules="pydicom"),
    "scipy": Library(
        pure_modules="""
            scipy.fft scipy.fftpack scipy.interpolate scipy.io scipy.linalg scipy.ndimage
            scipy.signal scipy.special
        """,
        opens=_BY_PYTHON,
        unseen_calls="mmread",
        settings=(_calls("scipy.special", "geterr", "seterr", is_per_thread=True),),
    ),
    "skimage": Library(
        pure_modules="""
            skimage.color skimage.draw skimage.exposure skimage.feature skimage.filters skimage.io
            skimage.morphology skimage.transform skimage.util
        """
    ),
    "sklearn": Library(
        opens=_BY_PYTHON,
        settings=(_calls("sklearn", "get_config", "set_config", is_per_thread=True),),
    ),
    "soundfile": Library(
        pure_modules="soundfile",
        opens=Opens.THROUGH_READERS,
        readers={"soundfile": "SoundFile.__init__"},
    ),
    "tensorflow": Library(
        pure_modules=f"{_TENSORFLOW}.ops.gen_image_ops {_TENSORFLOW}.ops.image_ops_impl",
        pure_calls={
            f"{_TENSORFLOW}.ops.io_ops": "read_file",
            f"{_TENSORFLOW}.ops.math_ops": "cast",
            f"{_TENSORFLOW}.framework.ops": "numpy",
        },
        readers={
            f"{_TENSORFLOW}.ops.gen_io_ops": "read_file",
            f"{_TENSORFLOW}.lib.io.file_io": "FileIO.__init__",
            "tensorflow": "data.TFRecordDataset.__init__ data.TextLineDataset.__init__",
        },
        stream=Stream(
            lambda tf, number: tf.random.set_seed(number), lambda tf: tf.compat.v1.get_seed(None)
        ),
        has_public_settings=False,
        is_framework=True,
    ),
    "tf_keras": Library(
        pure_calls={"tf_keras": _KERAS_IMAGES},
        opens=_BY_PYTHON,
        settings=_of_keras("tf_keras.src.backend_config"),
        has_public_settings=False,
        is_framework=True,
    ),
    "tifffile": Library(pure_modules="tifffile"),
    "torch": Library(
        opens=_BY_PYTHON,
        unseen_calls="from_file",
        settings=(
            _calls("torch", "get_default_dtype", "set_default_dtype"),
            _calls("torch", "is_grad_enabled", "set_grad_enabled", is_per_thread=True),
        ),
        stream=_OF_TORCH,
        has_public_settings=False,
        is_framework=True,
    ),
    "torchaudio": Library(stream=_OF_TORCH),
    "torchvision": Library(
        settings=(_calls("torchvision", "get_image_backend", "set_image_backend"),),
        stream=_OF_TORCH,
    ),
    "tqdm": Library(opens=_BY_PYTHON, is_inert=True),
    "yaml": Library(
        pure_modules="yaml",
        opens=_BY_PYTHON,
        settings=(Setting("yaml", "resolvers", helpers.yaml_resolvers, helpers.set_resolvers),),
        registries=tuple(
            ("yaml", f"{loader}.yaml_{kind}")
            for loader in helpers.YAML_LOADERS
            for kind in ("constructors", "multi_constructors")
        ),
    ),
    **dict.fromkeys(("netCDF4", "tables", "zarr"), Library(reads_on_indexing=True)),
    **dict.fromkeys(
        """
        audioread av dask decord openslide polars rasterio requests shapely SimpleITK tokenizers
        urllib3 xarray
        """.split(),  # noqa: SIM905
        Library(),
    ),
    **dict.fromkeys(
        """
        _pytest cloudpickle fsspec google huggingface_hub jaxlib joblib llvmlite ml_dtypes psutil
        pytest rich transformers
        """.split(),  # noqa: SIM905
        Library(has_public_settings=False),
    ),
}


# Calls that look up the names in their first argument, or in `where`, among the caller's variables.
QUERIES = {
    "duckdb": ("sql",),
    "numexpr": ("evaluate",),
    "pandas": ("eval", "query"),
    "tables": ("Expr", "get_where_list", "read_where", "where"),
}
QUERIES_IN_WHERE = frozenset({"read_hdf", "select"})


def row_of(module: str | None) -> Library | None:
    """Returns the row of the package that a module is in, going by its name alone."""
    package = (module or "").partition(".")[0]
    return LIBRARIES.get("builtins" if package in sys.stdlib_module_names else package)


def packages(has: Callable[[Library], object]) -> frozenset[str]:
    """Returns the packages of whose rows something is true."""
    return frozenset(package for package, row in LIBRARIES.items() if has(row))


def words(column: Callable[[Library], str]) -> frozenset[str]:
    """Returns the names in one column, over all rows."""
    return frozenset(word for row in LIBRARIES.values() for word in column(row).split())


def by_module(column: Callable[[Library], Mapping[str, str]]) -> dict[str, frozenset[str]]:
    """Returns a column that lists names by module, over all rows."""
    entries: Iterable[tuple[str, str]] = (e for r in LIBRARIES.values() for e in column(r).items())
    return {module: frozenset(names.split()) for module, names in entries}


def all_settings() -> Iterator[Setting]:
    return (setting for row in LIBRARIES.values() for setting in row.settings)
