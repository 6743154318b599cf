import functools
import inspect

import pytest

from tests.converter import forms, programs
from tests.converter.helpers import draws, ids, pids, take, without_pids
from tfthroughput import to_tf_dataset
from tfthroughput._state.source import source_of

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
    source = source_of(source)
    return source.settled()[1] if source.kind == "callable" else source.open()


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


@pytest.mark.filterwarnings("ignore")
def test_random_programs_match_plain_iteration():
    fates, wrong = programs.main(0, 80)
    assert wrong == []
    assert fates["split"] > 30
    assert fates["fell back"] > 10
