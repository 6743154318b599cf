"""The step time that a report expects after `to_tf_dataset`, against the one that is measured.

The model sleeps. The sources do real work, but for the one that stands in for slow storage.

    python benchmarks/monitor_prediction.py
"""

import io
import sys
import time

import monitor_workloads as w
import numpy as np
from PIL import Image, ImageFilter

from tfthroughput import ThroughputMonitor, to_tf_dataset

LIMIT = 0.25


def photos(jpeg):
    while True:
        images = []
        for _ in range(8):
            image = Image.open(io.BytesIO(jpeg)).rotate(np.random.uniform(-10, 10))
            images.append(np.asarray(image.filter(ImageFilter.SMOOTH).resize((8, 8)))[0, :, 0])
        yield np.array(images, "float32"), np.ones((8, 1), "float32")


def python(count):
    while True:
        total = sum(n * n for n in range(count))
        yield np.full((8, 8), total % 2, "float32"), np.ones((8, 1), "float32")


def storage(seconds):
    while True:
        time.sleep(seconds)
        yield np.ones((8, 8), "float32"), np.ones((8, 1), "float32")


def main():
    def report(model, data, steps):
        monitor, watch = ThroughputMonitor(verbose=0), w.Stopwatch(skip=steps // 2)
        model.fit(data, steps_per_epoch=steps, callbacks=[monitor, watch], verbose=0)
        return monitor.report, 1000 * watch.step_s

    file = io.BytesIO()
    Image.fromarray(np.random.randint(0, 255, (480, 640, 3), "uint8")).save(file, "JPEG")
    cases = {
        "photos, light model": (0.01, lambda: photos(file.getvalue())),
        "photos, heavy model": (0.09, lambda: photos(file.getvalue())),
        "pure Python": (0.01, lambda: python(1_000_000)),
        "slow storage": (0.02, lambda: storage(0.1)),
    }
    print(f"{w.LABEL}\n{'ms a step':22} {'plain':>6} {'expected':>9} {'measured':>9} {'error':>6}")
    worst = 0.0
    for name, (model_s, source) in cases.items():
        model = w.sleeping_model(model_s)
        plain, _ = report(model, source(), 24)
        _, measured_ms = report(
            model, to_tf_dataset(source()), round(8000 / plain.expected_step_ms)
        )
        error = plain.expected_step_ms / measured_ms - 1
        worst = max(worst, abs(error))
        figures = f"{plain.step_ms:6.0f} {plain.expected_step_ms:9.0f} {measured_ms:9.0f}"
        print(f"{name:22} {figures} {error:+6.0%}", flush=True)
    return worst > LIMIT


if __name__ == "__main__":
    sys.exit(main())
