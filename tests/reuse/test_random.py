"""A seeded few of the programs that `python -m tests.reuse.programs` runs."""

from tests.reuse import programs


def test_random_programs_give_the_same_with_reuse(tmp_path, monkeypatch):
    monkeypatch.setenv("REUSE_TEST", "1")
    outcomes = [programs.compare(number, tmp_path) for number in range(50)]
    assert [number for number, (is_same, _) in enumerate(outcomes) if not is_same] == []
    assert sum(bool(found) for _, found in outcomes) > 35


def test_random_programs_give_the_same_through_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("REUSE_TEST", "1")
    outcomes = [programs.compare_in_workers(number, tmp_path) for number in range(3)]
    assert [is_same for is_same, _ in outcomes] == [True] * 3
