"""Learns the edges that best reproduce the whole model.

1. Rank all edges by EAP-IG, and take the top 10 * n as candidates.
2. Give each a gate between 0 and 1. The gates always sum to n.
3. By gradient descent, bring the gated circuit's score close to the whole model's on each prompt, while the gates
   are pushed towards 0 or 1.
4. Select the n edges with the largest gates.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor
from tqdm import tqdm

from tlloc.attribution.edges import compute_edge_attribution, make_edge_task
from tlloc.core.errors import InputError, NotApplicableError, check_count
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import EdgeIndex
from tlloc.interventions.cached_task import CachedTask
from tlloc.interventions.edges import DisconnectedEdgesError, EdgePatcher
from tlloc.interventions.patch import check_gap, patch_task
from tlloc.localization.ranking import Ranking
from tlloc.models.identity import Model
from tlloc.scoring.metrics import KL, MetricLike
from tlloc.scoring.model_context import ModelContext, make_stimuli_key
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Pairs, Stimuli, check_pairs
from tlloc.stimuli.positions import PositionsLike, normalize_positions
from tlloc.units.edge_grid import EdgeGrid
from tlloc.units.sets import Units
from tlloc.units.sites import EDGE

_CANDIDATES_PER_EDGE = 10
_MIN_CANDIDATES = 1000
_PAIRS_PER_STEP = 8
_LEARNING_RATE = 0.25
_FINAL_TEMPERATURE = 0.15
_MAX_CACHED_TOKENS = 8192
_POSITION_CHECK_PAIRS = 32
_INITIAL_SIZE = 50
_BISECTION_COUNT = 3


@locks_model
def find_circuit(
    model: Model,
    pairs: Pairs,
    *,
    n: int | None = None,
    error: float | None = None,
    positions: PositionsLike = None,
    metric: MetricLike = None,
    steps: int = 100,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> Units:
    """Learn the `n` edges (by default 200) that best reproduce the whole model on these prompts.

    The most important edges come first. The circuit is fitted on all the pairs that it is given, so test it on others,
    with `check_circuit` or `CachedRun.patch`.

    Args:
        error: In place of `n`, find about the fewest edges whose `Patching.error` on these pairs is at most this.
            That learns a circuit for each of several sizes.
        positions: The only regions or positions at which edges act. Give the same when you test the circuit.
        steps: The number of steps of gradient descent, each on 8 pairs.
    """
    if error is not None and (n is not None or not isinstance(error, Real) or not 0 < error < 1):
        raise InputError("Give either n, or an error between 0 and 1, such as 0.1.")
    context = ModelContext(model, protocol)
    n = 200 if n is None else n
    for name, count, minimum in (("n", n, 1), ("steps", steps, 1), ("seed", seed, 0)):
        check_count(name, count, minimum)
    settings = get_circuit_settings(positions, metric)
    check_pairs(pairs, function="find_circuit")
    task = make_edge_task(context, pairs, settings)
    size = EdgeGrid(context.info, (EDGE,)).size
    if error is None and n > size:
        raise InputError(f"Cannot select {n:,} edges: {context.info} has {size:,}. Ask for fewer.")
    _check_has_gap(task)
    if (edge_positions := settings.get("positions")) is not None:
        sample = task.take(np.arange(min(len(task.pairs), _POSITION_CHECK_PAIRS)))
        EdgePatcher(sample).check_positions_connected([sample.get_step_mask(edge_positions)], edge_positions)

    ranking = rank_edges(context, task.pairs, settings)
    learn = partial(_learn_circuit, task, ranking, steps, seed)
    if error is None:
        return learn(n)

    def meets_error(circuit: Units) -> bool:
        try:
            restored = patch_task(task, circuit, None, False, False, "restore", settings.get("positions"))
        except DisconnectedEdgesError:
            return False
        return bool(restored.error <= error)

    lower_bound = 0
    n = min(_INITIAL_SIZE, size)
    while not meets_error(best := learn(n)):
        if n == size:
            raise NotApplicableError(f"Not even all edges reach an error of {error:g} at these positions. Raise it.")
        lower_bound = n
        n = min(2 * n, size)
    for _ in range(_BISECTION_COUNT):
        if meets_error(circuit := learn(n := max((lower_bound + len(best)) // 2, 1))):
            best = circuit
        else:
            lower_bound = n
    return best


def get_circuit_settings(positions: PositionsLike, metric: MetricLike) -> dict[str, Any]:
    if isinstance(metric, str) and metric == KL:
        raise InputError("A circuit is judged by the gap between good and bad, which 'kl' lacks. Use another metric.")
    settings = {"steps": 5, "positions": normalize_positions(positions), "metric": metric}
    return {key: value for key, value in settings.items() if value is not None}


def rank_edges(context: ModelContext, pairs: Stimuli, settings: Mapping[str, Any]) -> Ranking:
    """Rank the edges by EAP-IG. The last ranking is cached, since `find_circuit` and `check_circuit` both need it."""
    compute_ranking = partial(compute_edge_attribution, context, pairs, "integrated_gradients", settings)
    if callable(settings.get("metric")):  # whose closure may change
        return compute_ranking()
    return context.get_or_compute(
        "edges", (make_stimuli_key(pairs), pairs.name, pairs.metadata, settings), compute_ranking
    )


def _check_has_gap(task: ScoringTask) -> None:
    (intact,) = task.compute_scores()
    check_gap(intact)
    if len(task.pairs) > 1 and (gap := intact.difference_interval).low < 0 < gap.high:
        raise NotApplicableError(
            f"The model hardly tells these good and bad prompts apart: their gap is {intact.mean_difference:.2g} (95% "
            f"CI {gap.low:.2g} to {gap.high:.2g}), so there is nothing for a circuit to explain. Use more pairs, or "
            "check with tlloc.score that the model does the task."
        )


def _learn_circuit(task: ScoringTask, ranking: Ranking, steps: int, seed: int, n: int) -> Units:
    candidates = ranking.order[: max(_CANDIDATES_PER_EDGE * n, _MIN_CANDIDATES)]
    if n == len(candidates):
        return ranking.units_at(candidates)
    adapter = task.context.adapter
    rng = np.random.default_rng(seed)
    edge_index = EdgeIndex(adapter, ranking.grid.get_units_at(candidates), corrupt=False)
    log_magnitudes = np.log(np.abs(ranking.values.flat[candidates]) + 1e-12)
    logits = torch.tensor(log_magnitudes - log_magnitudes[n], dtype=torch.float32, device="cpu").requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=_LEARNING_RATE)
    temperatures = tqdm(np.geomspace(1, _FINAL_TEMPERATURE, steps), f"Learning {n:,} edges", delay=2, leave=False)
    for temperature, (cached_task, patcher, pair_indices) in zip(
        temperatures, _iter_minibatches(task, steps, rng), strict=False
    ):
        intact_scores = cached_task.compute_values([], tqdm(disable=True))[0]
        slopes = partial(_compute_error_slopes, intact_scores[0], np.mean(intact_scores[0] - intact_scores[1]))
        with torch.enable_grad():
            gates = _compute_gates(logits / temperature, n).to(adapter.device)
            edit = patcher.make_edit(edge_index, gates, cached_task.get_step_mask(ranking.settings.get("positions")))
            (logits.grad,) = cached_task.compute_gradients([edit], pair_indices, slopes, [logits])
        optimizer.step()
    return ranking.units_at(candidates[np.argsort(-logits.detach().numpy(), kind="stable")[:n]])


def _compute_error_slopes(intact_scores: Float[np.ndarray, "pair"], gap: float, scores: np.ndarray) -> np.ndarray:
    return (scores - intact_scores) / gap**2


def _compute_gates(logits: Float[Tensor, "edge"], n: int) -> Float[Tensor, "edge"]:
    """Return the sigmoids of `logits`, shifted so that they sum to `n`."""
    values = logits.detach().double().numpy()
    shift = brentq(lambda shift: expit(values + shift).sum() - n, -values.max() - 30, 30 - values.min())
    gates = torch.sigmoid(logits + shift)
    # A step of Newton's method changes no value here, but gives the shift its gradient.
    return torch.sigmoid(logits + shift - (gates.sum() - n) / (gates * (1 - gates)).sum().detach().clamp(min=1e-3))


def _iter_minibatches(
    task: ScoringTask, steps: int, rng: np.random.Generator
) -> Iterator[tuple[CachedTask, EdgePatcher, Int[np.ndarray, "batch"]]]:
    """Yield one minibatch of shuffled pairs for each of `steps`. Only one part of the pairs is cached at a time."""
    differing = [
        pair for pair, tokens in enumerate(task.texts.tokens[len(task.pairs) :]) if tokens != task.texts.tokens[pair]
    ]
    order = rng.permutation(differing)[: steps * _PAIRS_PER_STEP]
    parts = np.array_split(order, min(math.ceil(task.sizes[order].sum() / _MAX_CACHED_TOKENS), len(order), steps))
    for part, part_steps in zip(parts, np.array_split(np.arange(steps), len(parts)), strict=True):
        cached_task = CachedTask(task.context, task.pairs[part], task.metric)
        patcher = EdgePatcher(cached_task)
        size = min(_PAIRS_PER_STEP, len(part))
        epochs = [rng.permutation(len(part)) for _ in range(math.ceil(len(part_steps) * size / len(part)))]
        for pair_indices in np.concatenate(epochs)[: len(part_steps) * size].reshape(-1, size):
            yield cached_task, patcher, pair_indices
