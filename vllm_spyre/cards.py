"""Which cards the host names, and which of them are each engine's."""

from collections.abc import Mapping

from vllm_spyre.errors import ConfigError


def named_cards(environ: Mapping[str, str]) -> list[str]:
    """As IBM's image and device plugin name them. No call to the card's runtime lists them."""
    addresses = [value for name, value in environ.items() if name.startswith("AIU_WORLD_RANK_")]
    return (
        sorted(addresses)
        if addresses and "SPYRE_DEVICES" not in environ
        else _card_indices(environ)
    )


def _card_indices(environ: Mapping[str, str]) -> list[str]:
    count = environ.get("AIU_WORLD_SIZE", "")
    numbered = [str(card) for card in range(int(count))] if count.isdecimal() else []
    return environ.get("SPYRE_DEVICES", "").replace(",", " ").split() or numbered


def own_cards(engine: int, engines: int, ranks: int, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that give one data-parallel engine its slice of the host's cards."""
    cards = _card_indices(environ) or [str(card) for card in range(engines * ranks)]
    if len(cards) < engines * ranks:
        raise ConfigError(
            f"{engines} engines of {ranks} rank(s) need {engines * ranks} cards, but SPYRE_DEVICES "
            f"or AIU_WORLD_SIZE gives {len(cards)}. Lower --data-parallel-size-local."
        )
    first = engine * ranks
    variables = {
        "SPYRE_DEVICES": ",".join(cards[first : first + ranks]),
        "AIU_WORLD_SIZE": str(ranks),
    }
    for rank in range(ranks):
        if address := environ.get(f"AIU_WORLD_RANK_{first + rank}"):
            variables[f"AIU_WORLD_RANK_{rank}"] = address
    return variables
