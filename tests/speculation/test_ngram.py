import random

import pytest

from vllm_spyre.speculation.ngram import NgramDrafter

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 9, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        # The longest ending wins, and of equals the latest.
        ([0, 1, 2, 3, 4, 5, 1, 2, 6, 0, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([7, 7, 7], [7, 7, 7]),
        ([0xD800, 262_143, 0, 0xD800, 262_143], [0, 0xD800, 262_143]),
    ],
)
def test_drafts_continue_an_earlier_match(tokens, drafts):
    assert NgramDrafter(2, 4, max_drafts=3, max_len=100).propose(tokens) == drafts


def replay(prompt, output, min_ngram):
    """Steps and draft rows that a model would take to write `output`."""
    tokens, text = list(prompt), prompt + output
    drafter = NgramDrafter(min_ngram, 4, max_drafts=4, max_len=len(text))
    steps = draft_rows = 0
    while len(tokens) < len(text):
        drafts = drafter.propose(tokens)
        steps, draft_rows = steps + 1, draft_rows + len(drafts)
        for draft in [*drafts, None]:
            tokens.append(text[len(tokens)])
            if draft != tokens[-1]:
                break
    return steps, draft_rows


def test_drafts_stop_while_they_miss_and_resume_on_a_quotation():
    # With so few words nearly every ending has a match, and nearly every match misleads.
    words = random.Random(0).choices(range(20), k=1500)
    prompt, invented = words[:1000], words[1000:]
    steps, draft_rows = replay(prompt, invented, min_ngram=1)
    assert draft_rows < 0.05 * steps
    steps_with_quote, _ = replay(prompt, invented + prompt[100:300], min_ngram=1)
    assert steps_with_quote - steps < 55


def test_a_request_drafts_from_its_own_output_and_no_further_than_max_tokens():
    drafter, tokens = NgramDrafter(2, 4, max_drafts=3, max_len=10), [1, 2, 3, 4, 5, 1]
    assert drafter.propose(tokens) == []
    assert drafter.propose([*tokens, 2]) == [3, 4]
