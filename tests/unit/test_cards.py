import pytest

from vllm_spyre.cards import own_cards
from vllm_spyre.errors import ConfigError


def test_each_engine_gets_its_own_slice_of_the_cards():
    environ = {
        "SPYRE_DEVICES": "4, 5, 6, 7",
        **{f"AIU_WORLD_RANK_{n}": f"pci{n}" for n in range(4)},
    }
    assert own_cards(1, engines=2, ranks=2, environ=environ) == {
        "SPYRE_DEVICES": "6,7",
        "AIU_WORLD_SIZE": "2",
        "AIU_WORLD_RANK_0": "pci2",
        "AIU_WORLD_RANK_1": "pci3",
    }
    assert own_cards(2, engines=3, ranks=1, environ={})["SPYRE_DEVICES"] == "2"


def test_too_few_cards_are_refused():
    with pytest.raises(ConfigError, match=r"need 4 cards.*gives 2"):
        own_cards(0, engines=2, ranks=2, environ={"AIU_WORLD_SIZE": "2"})
