"""OpenCV's `VideoCapture`."""

import functools
import importlib
import os
from typing import Any

from tfthroughput._state import scratch
from tfthroughput._state.handles.reopening import NotReopenable, open_path
from tfthroughput._util.log import tolerating

_VIDEO_SUFFIXES = (".avi", ".mp4", ".mkv", ".mov", ".webm", ".mpg", ".mpeg", ".m4v", ".wmv", ".flv")
_VIDEO_OPTIONS = ("CAP_PROP_CONVERT_RGB", "CAP_PROP_ORIENTATION_AUTO")
_VIDEO_PARAMETERS = ("filename", "index", "apiPreference", "params")


def _cv2() -> Any:
    return importlib.import_module("cv2")


def _capture(*arguments: Any) -> Any:
    kind = _cv2().VideoCapture
    return getattr(kind, "original", kind)(*arguments)


def _frame_number(capture: Any) -> int:
    return int(capture.get(_cv2().CAP_PROP_POS_FRAMES))


def _describe_video(capture: Any) -> tuple[float, ...]:
    names = ("FRAME_COUNT", "FRAME_WIDTH", "FRAME_HEIGHT", "FPS", "BITRATE")
    facts = tuple(capture.get(getattr(_cv2(), f"CAP_PROP_{name}")) for name in names)
    if facts[0] <= 0:
        raise NotReopenable("a VideoCapture that is closed, or is a camera or a stream")
    return facts


@functools.lru_cache(maxsize=1024)
def _describe_file(path: str, changed_at: float) -> tuple[float, ...] | None:
    with tolerating("open a video", NotReopenable):
        return _describe_video(_capture(path))
    return None


def _is_same_video(capture: Any, path: str) -> bool:
    return _describe_file(path, os.path.getmtime(path)) == _describe_video(capture)


class Video:
    """Stands in for `cv2.VideoCapture`, which cannot safely be subclassed."""

    original: Any = None
    __slots__ = ("__dict__", "_capture")

    def __init__(self, *arguments: Any, **named: Any) -> None:
        arguments += tuple(named[name] for name in _VIDEO_PARAMETERS if name in named)
        self._capture = _capture(*arguments)
        self.arguments, self.position, self.is_open = arguments, 0, self._capture.isOpened()
        scratch.adopt(self)

    def set(self, name: int, value: float) -> bool:
        if name != _cv2().CAP_PROP_POS_FRAMES:
            return bool(self._call("set", name, value))
        is_set = self._capture.set(name, value)
        self.position = _frame_number(self._capture)
        return bool(is_set)

    def get(self, name: int) -> float:
        is_position = name in range(3)  # In milliseconds, in frames, or as a ratio.
        return float(self._call("get", name) if is_position else self._capture.get(name))

    def isOpened(self) -> bool:
        return bool(self._capture.isOpened())

    def open(self, *arguments: Any, **named: Any) -> bool:
        self.__init__(*arguments, **named)  # type: ignore[misc]
        return self.isOpened()

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self.position != _frame_number(self._capture) and self.is_file:
            self._capture.set(_cv2().CAP_PROP_POS_FRAMES, self.position)
        result = getattr(self._capture, name)(*args, **kwargs)
        self.position, self.is_open = _frame_number(self._capture), self.isOpened()
        return result

    @property
    def is_file(self) -> bool:
        return not self.isOpened() or self._capture.get(_cv2().CAP_PROP_FRAME_COUNT) > 0

    def __getattr__(self, name: str) -> Any:
        getattr(object.__getattribute__(self, "_capture"), name)
        return functools.partial(self._call, name)


def _video(arguments: tuple[Any, ...], position: int, is_open: bool, options: Any = ()) -> Video:
    video = Video(*arguments)
    for name in options:
        if video.get(name) != options[name]:
            video.set(name, options[name])
    video.position = position
    if not is_open:
        video.release()
    return video


def fingerprint(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Video):
        return _describe_video(value), _frame_number(value)
    return repr(value.arguments), value.position, value.is_open


def reduce(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Video):
        return _video, (value.arguments, value.position, value.is_open)
    names = (getattr(_cv2(), name) for name in _VIDEO_OPTIONS if hasattr(_cv2(), name))
    path = open_path(value, _VIDEO_SUFFIXES, _is_same_video)
    arguments = path, int(value.get(_cv2().CAP_PROP_BACKEND))
    return _video, (arguments, _frame_number(value), True, {n: value.get(n) for n in names})
