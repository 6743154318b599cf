"""The demo: the same training, first on a plain generator and then on the converted one."""

import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

from tfthroughput._util.machine import usable_cores
from tfthroughput._util.notices import printable
from tfthroughput.demo import photos
from tfthroughput.demo.photos import DemoError

__all__ = ["DemoError", "run"]

_BATCH_SIZE, _STEPS = 16, 40


def _model(classes: int) -> Any:
    import keras

    model = keras.Sequential(
        [
            keras.Input((photos.SIDE, photos.SIDE, 3)),
            keras.layers.Conv2D(8, 4, strides=4, activation="relu"),
            keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(max(2, classes), activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def _train(data: Any, classes: int, log_dir: Path) -> dict[str, Any]:
    from tfthroughput import ThroughputMonitor

    monitor = ThroughputMonitor(log_dir=log_dir, verbose=0)
    _model(classes).fit(data, steps_per_epoch=_STEPS, callbacks=[monitor], shuffle=False)
    assert monitor.report
    print(f"\n{monitor.report}", flush=True)
    return monitor.report.to_dict()


def run(images: Path | None, log_dir: Path | None) -> dict[str, Any]:
    """Trains twice and prints both reports. Raises `DemoError` for a folder that won't do."""
    from tfthroughput import to_tf_dataset

    log_dir = log_dir or Path("logs", time.strftime("demo-%Y%m%d-%H%M%S"))
    with tempfile.TemporaryDirectory() as scratch:
        if images is None:
            print("Making some photos to train on ...", flush=True)
            photos.make(Path(scratch))
        paths, labels = photos.find(images or Path(scratch))
        try:
            log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DemoError(f"The logs cannot be written: {error}. Pass --log-dir.") from None
        classes = max(labels) + 1

        print(f"\n1. model.fit(generator), on {len(paths)} images", flush=True)
        plain = _train(photos.batches(paths, labels, _BATCH_SIZE), classes, log_dir / "plain")

        print("\n2. model.fit(to_tf_dataset(generator))", flush=True)
        dataset = to_tf_dataset(photos.batches(paths, labels, _BATCH_SIZE))
        converted = _train(dataset, classes, log_dir / "converted")

    speed_up = plain["step_ms"] / converted["step_ms"]
    command = f"tensorboard --logdir {shlex.quote(str(log_dir))}"
    print(
        f"\nSpeed-up: {speed_up:.1f}x, from {plain['step_ms']:.0f} to {converted['step_ms']:.0f} "
        f"ms a step. Cores here: {usable_cores()}.\nTo see both runs, in the Throughput tab:\n"
        f"  {printable(command)}"
    )
    return {"plain": plain, "converted": converted, "speed_up": speed_up, "log_dir": str(log_dir)}
