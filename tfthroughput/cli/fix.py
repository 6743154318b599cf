"""`--fix`: converts or tunes the data that a script or a notebook hands to Keras."""

import dis
import importlib.util
import inspect
import itertools
import re
import sys
import types
from collections import OrderedDict
from typing import Any

from tfthroughput._util.log import logger
from tfthroughput.cli import output, rebinding
from tfthroughput.cli.conversion import Conversion, Reuse, conversion_of, converted, tuned

# Keras 3 moved these from `fit` to `PyDataset`.
REMOVED_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")
REMOVED_METHODS = ("fit_generator", "evaluate_generator", "predict_generator")
_KEPT = 4


def _say(text: str) -> None:
    output.say(f"tfthroughput: {text}", sys.stderr)


def edit_for_keras_3(error: BaseException) -> str | None:
    """Returns the edit for an error that comes from running code for Keras 2 on Keras 3."""
    if isinstance(error, AttributeError) and error.name in REMOVED_METHODS:
        new = error.name.removesuffix("_generator")
        return f"Keras 3 has no {error.name}(): call {new}(), which takes a generator too."
    pattern = r"\b(fit|evaluate|predict)\(\) got an unexpected keyword argument '(\w+)'"
    found = re.search(pattern, str(error)) if isinstance(error, TypeError) else None
    if found and found[2] in REMOVED_ARGUMENTS:
        return f"Keras 3's {found[1]}() has no {found[2]}=: drop it, and use to_tf_dataset()."
    return None


def _is_ours(data: Any) -> bool:
    return type(data).__module__.startswith("tfthroughput.")


def _is_dataset(data: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(data, tensorflow.data.Dataset)


def _takes_sent_values(code: types.CodeType) -> bool:
    steps = [step.opname for step in dis.get_instructions(code) if step.opname != "RESUME"]
    pairs = itertools.pairwise(steps)
    unused = "POP_TOP", "JUMP_BACKWARD_NO_INTERRUPT"  # The second is in `yield from`.
    return any(one == "YIELD_VALUE" and two not in unused for one, two in pairs)


def has_started(data: Any) -> bool:
    """Says whether this is a generator that has been read from."""
    return inspect.isgenerator(data) and inspect.getgeneratorstate(data) != inspect.GEN_CREATED


def _why_not_converted(generator: Any) -> str | None:
    """Returns why the script could tell that workers read a copy of a generator, if it could."""
    from tfthroughput._data.loans import reads_shared_iterator

    if has_started(generator):
        return "it has been read from. Make it anew, and give fit() the new one"
    if _takes_sent_values(generator.gi_code):
        return "the script may `send` values to it"
    if reads_shared_iterator(generator):
        return "it reads an iterator that the script holds too, which would give its batches again"
    holder = rebinding.obstacle_to(generator)
    return holder and f"it is held by {holder} too, which would give its batches again"


class Fixer:
    """Replaces each source once, so that a later call goes on with the same replacement.

    Attributes:
        refusals: What it has said of the last `fit`'s data that it could not convert.
        has_replaced: Whether it has replaced any of that data.
    """

    def __init__(self, reuse: Reuse) -> None:
        self.reuse = reuse
        # The script's object is kept too, so that no other takes its id.
        self._replaced: OrderedDict[int, tuple[Any, Any]] = OrderedDict()
        self._said: set[str] = set()
        self.begin_fit()

    def begin_fit(self) -> None:
        self.refusals: list[str] = []
        self.has_replaced = False

    def forget_messages(self) -> None:
        """Lets each message be said once more."""
        self._said.clear()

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
        """Returns the dataset that has taken over from a generator, or else `data`."""
        conversion = conversion_of(data)
        return conversion.dataset(self.reuse) if conversion else data

    def fixed(self, data: Any, role: str, keras: Any) -> Any:
        """Returns what to give Keras in place of `data`. `role` is what messages call it."""
        fixed = self._fixed(data, role, keras)
        self.has_replaced |= fixed is not data
        return fixed

    def _fixed(self, data: Any, role: str, keras: Any) -> Any:
        if inspect.isgenerator(data):
            return self.known(data) if conversion_of(data) else self._fixed_generator(data, role)
        if _is_ours(data) or not (isinstance(data, keras.utils.Sequence) or _is_dataset(data)):
            if data is not None:
                self._say_once(f"the {role} ({type(data).__name__}) is left as it is.")
            return data
        if id(data) not in self._replaced:
            if len(self._replaced) == _KEPT:  # Ends the workers of the earlier folds of a loop.
                self._replaced.popitem(last=False)
            self._replaced[id(data)] = (data, self._replacement(data, role))
        self._replaced.move_to_end(id(data))
        return self._replaced[id(data)][1]

    def _fixed_generator(self, generator: Any, role: str) -> Any:
        """Converts a generator, and makes the script's names for it lead to what is left of it."""
        if why := _why_not_converted(generator):
            text = f"the {role} ({generator.__name__}) is left as it is, because {why}."
            self._say_once(text)
            self.refusals.append(f"--fix could not do that: {text}")
            return generator
        # What the script evaluates on must not be what it has just trained on.
        restart = False if role == "training data" else None
        dataset = self._replacement(generator, role, restart=restart)
        if dataset is not generator:
            Conversion(generator, dataset, self.reuse, restart)
        return dataset

    def _replacement(self, data: Any, role: str, **options: Any) -> Any:
        if importlib.util.find_spec("tensorflow") is None:
            self._say_once(f"the {role} is left as it is, because TensorFlow is not installed.")
            return data
        try:
            if _is_dataset(data):
                _say(f"tuning the {role}, a tf.data.Dataset.")
                if self.reuse:
                    self._say_once("--reuse has no effect on a tf.data.Dataset.")
                return tuned(data)
            dataset = converted(data, reuse=self.reuse, **options)
        except (TypeError, ValueError, NotImplementedError) as error:  # Keras may yet take it.
            logger.debug("Could not convert the %s", role, exc_info=True)
            _say(f"the {role} is left as it is, because to_tf_dataset() refused it: {error}")
            return data
        name = data.__name__ if inspect.isgenerator(data) else type(data).__name__
        self._say_once(f"the {role} ({name}) now goes through to_tf_dataset().")
        return dataset
