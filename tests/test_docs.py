"""Runs the manual: every `python` block of README.md and docs/*.md.

The blocks of a page run in order, in one namespace and in an empty working folder. They can use:

    model         a small compiled Keras model, from (n, 16, 16, 3) images to one number
    paths, files  64 JPEG files, also found as photos/*.jpg
    load          load(path) -> a (16, 16, 3) float32 array
    my_generator  my_generator(paths, batch_size): endless batches of images and labels
    data          a tf.data.Dataset of 8 such batches
    keras, np, tf

Nothing of tfthroughput is given: a page imports what it uses. A block that is not meant to run,
such as a signature, is fenced as `text`. Links and `tfthroughput` commands are checked as well.
"""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import pytest

from tfthroughput import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

PRELUDE = """
import os

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

os.mkdir("photos")
paths = files = [f"photos/{n:02}.jpg" for n in range(64)]
for n, path in enumerate(paths):
    Image.new("RGB", (32, 32), (4 * n, 0, 0)).save(path)

def load(path):
    with Image.open(path) as image:
        return np.asarray(image.resize((16, 16)), "float32") / 255

def my_generator(paths, batch_size):
    while True:
        for start in range(0, len(paths), batch_size):
            images = np.stack([load(path) for path in paths[start : start + batch_size]])
            yield images, images.mean(axis=(1, 2, 3))

data = tf.data.Dataset.from_tensor_slices(next(my_generator(paths, 64))).batch(8)
model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(1)])
model.compile("adam", "mse")
"""


def blocks(page, *languages):
    """The line on which each block starts, and its text."""
    text = page.read_text(encoding="utf-8")
    return [
        (text.count("\n", 0, found.start(2)), textwrap.dedent(found[2]))
        for found in FENCE.finditer(text)
        if found[1] in languages
    ]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    for line, code in [(0, PRELUDE), *blocks(page, "python")]:
        # The converter reads source from files. A traceback's line numbers are the page's.
        file = tmp_path / f"{page.stem}_{line}.py"
        file.write_text("\n" * line + code, encoding="utf-8")
        exec(compile(file.read_bytes(), file, "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_commands_are_real(page):
    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for _, code in blocks(page, "sh", "bash", "shell", "console"):
        for command in re.findall(r"^(?:\$ )?tfthroughput ([^|>&\n]+)", code, re.MULTILINE):
            cli._parser().parse_args(cli._split(shlex.split(command, comments=True))[0])
