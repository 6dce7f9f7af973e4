"""Turns a step's logits into each request's next tokens.

Rows are handled one by one, and all state belongs to a request. So a request's tokens do not
depend on its batch, and its failure is its own. A draft is accepted when it equals the token
chosen at its row, which leaves the output exactly as it would be without drafts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams, SamplingType

from vllm_spyre.log import get_logger
from vllm_spyre.models.generation_config import in_force
from vllm_spyre.sampling.checkpoint_rules import PLAIN_DRAW, CheckpointRules
from vllm_spyre.sampling.custom import CustomProcessors
from vllm_spyre.sampling.draw import DrawSettings, Multinomial, mask_outside_nucleus
from vllm_spyre.sampling.reasoning import ThinkingBudget, load_parser
from vllm_spyre.sampling.rules import Rule, apply_grammar, built_in_rules
from vllm_spyre.sampling.scores import Logprobs, Scores, ranked_ids, reported_values, score, stack

logger = get_logger(__name__)

# Stands for the best token of a row that holds NaN or infinity.
NOT_FINITE = -1


@dataclass(slots=True)
class Sampled:
    # For each request, its accepted drafts and one more token; or nothing, if it failed.
    tokens: list[list[int]]
    logprobs: Logprobs | None
    dead_ends: list[str]  # those of the failed requests whose own settings are at fault


@dataclass(slots=True)
class _Request:
    params: SamplingParams
    tokens: list[int]
    seed: int | None  # None when the request is greedy
    rules: list[Rule]
    draw: DrawSettings


@dataclass(slots=True)
class _Reply:
    tokens: list[int]
    # One for each token, if the request wants logprobs.
    scores: list[Scores]
    is_dead_end: bool = False


class _NoChoiceError(Exception):
    """A row of logits offers no token."""


class _DeadEndError(_NoChoiceError):
    """The logits were finite, but the request's settings leave no token."""


class Sampler:
    def __init__(self, vllm_config: VllmConfig) -> None:
        model_config = vllm_config.model_config
        self._config = vllm_config
        self._vocab_size: int = model_config.get_vocab_size()
        self._logprobs_mode: str = model_config.logprobs_mode
        self._reports_raw = self._logprobs_mode.startswith("raw_")
        engine = vllm_config.parallel_config.data_parallel_index  # or all engines would draw alike
        self._seeds = np.random.default_rng([model_config.seed % 2**64, engine])
        self._multinomial = Multinomial(self._vocab_size)
        self._custom = CustomProcessors(vllm_config)
        self._parser = load_parser(vllm_config)
        self._requests: dict[str, _Request] = {}

    def add(
        self, request_id: str, params: SamplingParams, tokens: Sequence[int], prompt_len: int
    ) -> None:
        """`tokens` is the prompt, and whatever was generated before a preemption.

        A request that cannot be set up fails when it is first sampled.
        """
        self.remove(request_id)
        try:
            self._requests[request_id] = self._set_up(request_id, params, list(tokens), prompt_len)
        except Exception:
            logger.exception("Request %s cannot be sampled.", request_id)

    def remove(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._custom.remove(request_id)

    def seed_of(self, request_id: str) -> int | None:
        """With a token's position, it fixes the noise of that token's draw. None if greedy."""
        request = self._requests.get(request_id)
        return request.seed if request else None

    def sample(
        self,
        request_ids: list[str],
        logits: torch.Tensor,
        drafts: dict[str, list[int]],
        bitmasks: dict[str, np.ndarray],
    ) -> Sampled:
        """`logits` has a row for each request and one for each of its drafts. It is overwritten."""
        rows = logits.numpy()
        argmaxes = rows.argmax(1)
        # argmax prefers NaN to any number, so this one logit shows whether the row is usable.
        argmaxes[~np.isfinite(rows[np.arange(len(rows)), argmaxes])] = NOT_FINITE
        replies = []
        end = 0
        with np.errstate(all="ignore"):
            for request_id in request_ids:
                own_drafts = drafts.get(request_id, ())
                start, end = end, end + 1 + len(own_drafts)
                best, masks = argmaxes[start:end].tolist(), bitmasks.get(request_id)
                replies.append(self._reply(request_id, rows[start:end], best, own_drafts, masks))
        dead_ends = [i for i, reply in zip(request_ids, replies, strict=True) if reply.is_dead_end]
        return Sampled([reply.tokens for reply in replies], _logprobs_of(replies), dead_ends)

    def _set_up(
        self, request_id: str, params: SamplingParams, tokens: list[int], prompt_len: int
    ) -> _Request:
        model, prompt = self._config.model_config, tokens[:prompt_len]
        settings = in_force(model.override_generation_config, params.extra_args)
        max_length = min(
            prompt_len + (params.max_tokens or model.max_model_len), model.max_model_len
        )
        checkpoints = CheckpointRules(settings, params, prompt, max_length)
        rules = built_in_rules(params, prompt, self._vocab_size, checkpoints.before_penalties)
        rules += checkpoints.after_penalties
        rules += self._custom.add(request_id, params, tokens, prompt_len)
        if (budget := params.thinking_token_budget) is not None:
            rules.append(ThinkingBudget(budget, self._config.reasoning_config, self._parser))
        draw = PLAIN_DRAW if checkpoints.warpers else params
        return _Request(params, tokens, self._seed_for(params), rules + checkpoints.warpers, draw)

    def _seed_for(self, params: SamplingParams) -> int | None:
        if params.sampling_type == SamplingType.GREEDY:
            return None
        return int(self._seeds.integers(2**63)) if params.seed is None else params.seed % 2**64

    def _reply(
        self,
        request_id: str,
        rows: np.ndarray,
        argmaxes: list[int],
        drafts: Sequence[int],
        bitmasks: np.ndarray | None,
    ) -> _Reply:
        """A fault at a draft's row keeps the tokens before it, since they may end the request."""
        reply = _Reply([], [])
        request = self._requests.get(request_id)
        if request is None:
            return reply
        try:
            for index, argmax in enumerate(argmaxes):
                bitmask = None if bitmasks is None else bitmasks[index]
                token, scores = self._choose(request, rows[index], argmax, bitmask)
                request.tokens.append(token)
                reply.tokens.append(token)
                if scores is not None:
                    reply.scores.append(scores)
                if index == len(drafts) or token != drafts[index]:
                    break
        except _NoChoiceError as error:
            logger.error("Request %s has no next token: %s.", request_id, error)
            reply.is_dead_end = isinstance(error, _DeadEndError) and not reply.tokens
        except Exception:
            logger.exception("Request %s failed in sampling.", request_id)
        return reply

    def _choose(
        self, request: _Request, row: np.ndarray, argmax: int, bitmask: np.ndarray | None
    ) -> tuple[int, Scores | None]:
        if argmax == NOT_FINITE:
            raise _NoChoiceError("the model's logits are NaN or infinite")
        params, draw = request.params, request.draw
        wants_scores = params.num_logprobs is not None
        if bitmask is not None:
            apply_grammar(row, bitmask)
        # As in vLLM, even raw logprobs come after the grammar.
        reported = row.copy() if wants_scores and self._reports_raw else row
        for rule in request.rules:
            rule(row, request.tokens)
        token = _best_remaining(row) if request.rules or bitmask is not None else argmax
        if request.seed is not None:
            if not math.isfinite(row[token] / np.float32(draw.temperature)):
                raise _DeadEndError("its logits overflow at its temperature")
            token = self._multinomial.draw(row, draw, request.seed, len(request.tokens))
        if not wants_scores:
            return token, None
        if not self._reports_raw and draw.top_p < 1:
            mask_outside_nucleus(row, draw.top_p, token)
        alternatives = params.logprob_token_ids or ranked_ids(reported, params.logprobs)
        values = reported_values(reported, self._logprobs_mode)
        return token, score(reported, values, token, alternatives)


def _best_remaining(row: np.ndarray) -> int:
    token = int(row.argmax())
    if row[token] == -np.inf:
        raise _DeadEndError("its constraints together rule out every token")
    if not math.isfinite(row[token]):
        raise _NoChoiceError("a penalty or a logits processor made its logits NaN or infinite")
    return token


def _logprobs_of(replies: list[_Reply]) -> Logprobs | None:
    positions = [scores for reply in replies for scores in reply.scores]
    if not positions:
        return None
    starts = list(accumulate((len(reply.scores) for reply in replies), initial=0))
    return Logprobs(*stack(positions), starts)
