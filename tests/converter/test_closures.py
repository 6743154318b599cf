"""Loops that load through a local function, which reads the loop's variables."""

import random

import numpy as np
import pytest

from tests.converter.helpers import load_all, pids, without_pids
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def by_def(reorders):
    def read():
        return load_all([sample])

    order, shuffler = list(range(8)), random.Random(3)
    for step in range(24):
        if step % 8 == 0:
            shuffler.shuffle(order)
        sample = order[step % 8]
        rows = read()
        if rows[0, 0] == reorders:
            order.reverse()
        yield rows


def by_lambda_in_a_table(reorders):
    readers, order = {"png": lambda: load_all([sample])}, list(range(8))
    random.seed(3)
    for step in range(24):
        if step % 8 == 0:
            random.shuffle(order)
        sample = order[step % 8]
        rows = readers["png"]()
        if rows[0, 0] == reorders:
            order.reverse()
        yield rows


def by_two_functions(reorders):
    def read():
        return load_all([chosen()])

    def chosen():
        return sample

    order = list(range(8))
    random.seed(3)
    for step in range(24):
        if step % 8 == 0:
            random.shuffle(order)
        sample = order[step % 8]
        rows = read()
        if rows[0, 0] == reorders:
            order.reverse()
        yield rows


def with_no_dependence():
    def read():
        return load_all([sample])

    order = list(range(8))
    random.seed(3)
    for step in range(24):
        if step % 8 == 0:
            random.shuffle(order)
        sample = order[step % 8]
        yield read()


def in_batches():
    def read():
        return load_all([sample])[0]

    for start in range(0, 48, 2):
        rows = []
        for sample in (start, start + 1):  # noqa: B007 - `read` uses it.
            rows.append(read())
        yield np.array(rows)


def after_the_load():
    def finish():
        return rows[::-1]

    for start in range(0, 48, 2):
        rows = load_all([start, start + 1])
        yield finish()


def over_a_growing_list():
    def flush():
        return np.array(rows)

    rows = []
    for sample in range(48):
        rows.append(load_all([sample])[0])
        if len(rows) == 2:
            yield flush()
            rows = []


def made_in_the_loop():
    for start in range(0, 48, 2):

        def flip():
            return rows[::-1]  # noqa: B023

        rows = load_all([start, start + 1])
        rows = flip()
        yield rows


@pytest.mark.parametrize("form", [by_def, by_lambda_in_a_table, by_two_functions])
def test_an_order_that_depends_on_the_data_is_named_and_keeps_its_seeded_shuffles(form):
    with (
        pytest.warns(ConverterWarning, match="`order` carries loaded data"),
        Loader(form(5), workers=2) as loader,
    ):
        rows = list(loader)
    assert without_pids(rows) == without_pids(list(form(5)))


@pytest.mark.parametrize(
    "form", [with_no_dependence, in_batches, after_the_load, over_a_growing_list, made_in_the_loop]
)
def test_any_other_loop_runs_in_parallel(form):
    with Loader(form(), workers=2) as loader:
        rows = list(loader)
    assert without_pids(rows) == without_pids(list(form()))
    assert len(pids(rows[-8:])) > 1
