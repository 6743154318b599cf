import functools
import inspect
import itertools

import pytest

from tests.converter import forms
from tests.converter.helpers import draws, ids, pids, take, without_pids
from tfthroughput import to_tf_dataset

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


@pytest.fixture(params=forms.PARALLEL)
def make(request, tmp_path):
    form = forms.PARALLEL[request.param]
    if "path" not in inspect.signature(form).parameters:
        return form
    path = tmp_path / "list.csv"
    path.write_text("".join(f"{n},{n + 1}\n" for n in range(0, forms.COUNT, 2)))
    return functools.partial(form, path=path)


def plain(source):
    if hasattr(source, "__getitem__"):
        return (source[index] for index in range(len(source)))
    if not callable(source):
        return iter(source)
    first = source()
    return (
        first
        if inspect.isgenerator(first)
        else itertools.chain([first], (source() for _ in itertools.count()))
    )


def test_a_form_runs_in_parallel_and_keeps_its_data(make):
    rows = take(to_tf_dataset(make(False), workers=3), 24)
    assert without_pids(rows) == without_pids(take(plain(make(False)), 24))
    assert len(pids(rows[-8:])) > 1

    rows = take(to_tf_dataset(make(True), workers=3, seed=5), 44)
    assert len(pids(rows[-8:])) > 1
    assert len(set(draws(rows))) == len(draws(rows))
    for start in (0, forms.COUNT):
        assert sorted(ids(rows)[start : start + forms.COUNT]) == list(range(forms.COUNT))
    alone = take(to_tf_dataset(make(True), workers=1, seed=5), 14)
    assert without_pids(alone) == without_pids(rows[:14])
