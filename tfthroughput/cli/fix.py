"""`tfthroughput run --fix`: converts or tunes the data that a script hands to Keras."""

import importlib.util
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from tfthroughput._util.log import logger
from tfthroughput.cli import output

# Keras 3 moved these from `fit` to `PyDataset`.
REMOVED_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")
_KEPT_INDEXED = 4


def _say(text: str) -> None:
    output.say(f"tfthroughput: {text}", sys.stderr)


def _is_ours(data: Any) -> bool:
    return type(data).__module__.startswith("tfthroughput.")


def _is_dataset(data: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(data, tensorflow.data.Dataset)


def _has_length(data: Any) -> bool:
    """A `PyDataset` may be endless."""
    try:
        return len(data) > 0
    except (TypeError, NotImplementedError):
        return False


class Fixer:
    """Replaces each source once, so that a later call goes on with the same replacement."""

    def __init__(self) -> None:
        # The script's object is kept too, so that no other takes its id.
        self._replaced: OrderedDict[tuple[int, bool], tuple[Any, Any]] = OrderedDict()
        self._said: set[str] = set()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _say(text)

    def drop_removed_arguments(self, method: Any, kwargs: dict[str, Any]) -> None:
        accepted = inspect.signature(method).parameters
        if dropped := [
            name for name in REMOVED_ARGUMENTS if name in kwargs and name not in accepted
        ]:
            for name in dropped:
                del kwargs[name]
            listed = ", ".join(f"{name}=" for name in dropped)
            self._say_once(f"Keras 3 has no {listed}. --fix chooses the workers itself.")

    def known(self, data: Any) -> Any:
        """The replacement that has taken over from a generator, or else `data`."""
        is_replaced = isinstance(data, Iterator) and (id(data), False) in self._replaced
        return self._replaced[id(data), False][1] if is_replaced else data

    def fixed(self, data: Any, role: str, keras: Any, *, shuffle: bool) -> Any:
        """What to give Keras in place of `data`. `role` is what messages call it."""
        is_indexed = isinstance(data, keras.utils.Sequence) and _has_length(data)
        if _is_ours(data) or not (is_indexed or inspect.isgenerator(data) or _is_dataset(data)):
            if data is not None:
                self._say_once(f"the {role} ({type(data).__name__}) is left as it is.")
            return data
        key = (id(data), shuffle and is_indexed)
        if key not in self._replaced:
            self._forget_unused()
            self._replaced[key] = (data, self._replacement(data, role, shuffle=key[1]))
        self._replaced.move_to_end(key)
        return self._replaced[key][1]

    def _forget_unused(self) -> None:
        """Ends the workers of sources that the script is done with, as in a loop over folds."""
        for key in list(self._replaced):
            data = self._replaced[key][0]
            # Only a generator has a position to lose. If this entry, `data` and the call below are
            # all that hold it, the script cannot ask for it again.
            is_old = key not in list(self._replaced)[-_KEPT_INDEXED:]
            if sys.getrefcount(data) <= 3 if inspect.isgenerator(data) else is_old:
                del self._replaced[key]

    def _replacement(self, data: Any, role: str, *, shuffle: bool) -> Any:
        if importlib.util.find_spec("tensorflow") is None:
            self._say_once(f"the {role} is left as it is, because TensorFlow is not installed.")
            return data
        from tfthroughput._data.shuffled import ShuffledBatches
        from tfthroughput.convert import to_tf_dataset, tune

        try:
            if _is_dataset(data):
                _say(f"tuning the {role}, a tf.data.Dataset.")
                return tune(data)
            if inspect.isgenerator(data):
                converted = to_tf_dataset(data, restart=False)
            else:
                converted = to_tf_dataset(ShuffledBatches(data) if shuffle else data)
        except (TypeError, ValueError) as error:  # A refusal. Keras may yet take the source.
            logger.debug("Could not convert the %s", role, exc_info=True)
            _say(f"the {role} is left as it is, because to_tf_dataset() refused it: {error}")
            return data
        name = data.__name__ if inspect.isgenerator(data) else type(data).__name__
        self._say_once(f"the {role} ({name}) now goes through to_tf_dataset().")
        return converted
