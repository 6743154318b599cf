import pytest

from tests.gpu.fake_driver import card, uuid_of
from tfthroughput._gpu.devices import cuda_cards
from tfthroughput._gpu.nvml import Nvml


def matched(variable):
    with Nvml() as nvml:
        environ = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
        return [found.uuid for found in cuda_cards(nvml.cards, environ)]


@pytest.mark.parametrize(
    ("variable", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,1", [2, 1]),
        ("2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,3,0", [1]),
        ("1,1", []),
        (uuid_of(2), [2]),
        ("GPU-1a,GPU-0", [1, 0]),
        ("GPU-", []),
    ],
)
def test_the_variable_selects_and_renumbers(fake_driver, variable, indices):
    fake_driver.set(card(), card(), card())
    assert matched(variable) == [uuid_of(index) for index in indices]


def test_indices_follow_the_pci_bus(fake_driver):
    fake_driver.set(card(pci="00000000:B3:00.0"), card(pci="00000000:17:00.0"))
    assert matched("0") == [uuid_of(1)]


def test_once_cuda_runs_its_own_order_wins_over_a_variable_set_too_late(fake_driver):
    fake_driver.set(card(), card(), card(), cuda_order="20")
    assert matched("1") == [uuid_of(2), uuid_of(0)]


def test_a_card_in_mig_mode_stands_for_its_first_instance(fake_driver):
    fake_driver.set(card(instances=[{}, {}]))
    assert matched("0") == matched(None) == [uuid_of(0, 0)]
