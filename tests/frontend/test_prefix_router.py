"""The policy alone. A chunk is two blocks, and a rank's cache holds 1,000."""

import pytest

from vllm_spyre.frontend.prefix_router import PrefixRouter, Prompt
from vllm_spyre.shapes import PagedLimits

pytestmark = pytest.mark.quick

CHUNK = 128


def prompt(*runs):
    """Each run is a token, and how many chunks it fills."""
    return Prompt.of([token for token, chunks in runs for _ in range(int(chunks * CHUNK))])


@pytest.fixture
def router():
    """Prompts have taken just under eight chunks each, so a request in flight costs two."""
    router = PrefixRouter(3, PagedLimits(4096, 4, 4, 4096, num_blocks=1000, chunk_size=CHUNK))
    for token in range(1000, 1300):
        router.note(prompt((token, 8)), token % 3)
    return router


@pytest.mark.parametrize(("load", "rank"), [(1, 1), (4, 1), (6, None)])
def test_a_hit_of_eight_chunks_is_worth_four_more_requests(router, load, rank):
    router.note(prompt((1, 8)), 1)
    assert router.choose(prompt((1, 8), (2, 1)), [1, load, 1]) == rank


def test_the_longest_hit_wins_unless_a_shorter_one_is_much_less_busy(router):
    router.note(prompt((1, 6)), 0)
    router.note(prompt((1, 6), (2, 3)), 2)
    turn = prompt((1, 6), (2, 3), (3, 1))
    assert [router.choose(turn, [0, 0, load]) for load in (0, 2)] == [2, 0]


def test_load_decides_when_no_chunk_is_saved(router):
    router.note(prompt((1, 0.5), (2, 3)), 1)
    assert router.choose(prompt((1, 0.5), (3, 1.5)), [0, 0, 0]) is None  # two chunks either way
    assert router.choose(prompt((1, 0.5), (3, 1)), [0, 0, 0]) == 1
    assert router.choose(prompt((4, 0.5), (2, 3)), [0, 0, 0]) is None
    assert router.choose(prompt((1, 0.25)), [0, 0, 0]) is None


def follow(router, prompts, loads):
    """The ranks that they go to. Rank 0 is the least loaded."""
    ranks = []
    for each in prompts:
        ranks.append(router.choose(each, loads) or 0)
        router.note(each, ranks[-1])
    return ranks


def test_a_system_prompt_spreads_even_from_a_rank_that_is_hardly_busier(router):
    router.note(prompt((1, 7)), 1)
    questions = [prompt((1, 7), (token, 8)) for token in range(2, 8)]
    assert follow(router, questions, [0, 1, 5]) == [1, 1, 1, 0, 0, 0]


def test_a_conversation_stays_on_such_a_rank(router):
    router.note(prompt((1, 7)), 1)
    turns = [prompt((1, 7), (2, chunks)) for chunks in range(1, 20)]
    assert set(follow(router, turns, [0, 1, 5])) == {1}


@pytest.mark.parametrize(
    ("other_rank", "blocks", "rank"), [(1, 900, 1), (1, 1000, None), (0, 1000, 1)]
)
def test_a_rank_forgets_what_its_cache_would_have_evicted(router, other_rank, blocks, rank):
    router.note(prompt((1, 8)), 1)
    router.note(prompt((2, blocks / 2)), other_rank)
    assert router.choose(prompt((1, 9)), [0, 0, 0]) == rank
