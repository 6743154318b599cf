"""Random programs, and random sequences of operations. Both are seeded."""

import pytest

from tests.converter import operations, programs

pytestmark = pytest.mark.filterwarnings("ignore")


def test_random_programs_match_plain_iteration():
    fates, wrong = programs.main(0, 48)
    assert wrong == []
    assert fates["split"] > 12
    assert fates["serial"] > 5
    assert programs.main(131, 1)[1] == programs.main(136, 1)[1] == []  # A `break` or `continue`.


def test_random_operations_keep_every_promise():
    assert operations.main(0, 25) >= 25
