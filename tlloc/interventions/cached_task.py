"""A scoring task that caches its clean pass."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.progress import make_progress_bar
from tlloc.engine import Edit, Features, Trace, compute_gradients, estimate_trace_bytes
from tlloc.models.memory import check_fits_in_memory
from tlloc.models.model_adapter import HookLocation
from tlloc.scoring.metrics import KL, Metric
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Stimuli

# Edits resume from "resid", and these two sites are patched most. An unvalidated family may have no heads.
_CACHED_SITES = ("resid", "head")


class CachedTask(ScoringTask):
    def __init__(self, context: ModelContext, stimuli: Stimuli, metric: Metric) -> None:
        super().__init__(context, stimuli, metric)
        locations = [
            (site, layer)
            for site in _CACHED_SITES[: 1 + context.adapter.is_checked]
            for layer in range(context.info.n_layers)
        ]
        n_tokens = self.sizes.sum() if context.info.masked else sum(map(len, set(self.texts.tokens)))
        byte_count = (
            estimate_trace_bytes(context.adapter, n_tokens, locations)
            + (metric.name == KL) * 4 * len(self.texts.tokens) * context.adapter.model.cfg.d_vocab
        )
        check_fits_in_memory(
            byte_count,
            context.adapter.device,
            "This cached run",
            "Cache fewer pairs, or use tlloc.ablate, which streams them.",
        )
        with make_progress_bar("Caching", len(self.scored.inputs)) as progress:
            self.trace = Trace(context.runner, self.scored, locations, keep_keys=True).record(context.runner, progress)
        self._features_by_spans: dict[bytes, Features] = {}

    def attach(self, context: ModelContext) -> None:
        """Bind the task to a later call's `context`. A metric function is re-evaluated, as its closure may differ."""
        if context is not self.context:
            self.context = context
            if self.metric.function:
                self.trace.rescore(context.runner)

    def iter_parts(self, n_tokens: int | None = None) -> Iterator[tuple[Int[np.ndarray, "pair"], ScoringTask]]:
        yield np.arange(len(self.stimuli)), self

    def run(self, edits: Sequence[Edit], progress: tqdm) -> Float[np.ndarray, "clean_then_edits prediction"]:
        progress.update(len(self.scored.inputs))
        return self.trace.score_edits(self.context.runner, edits, progress)

    def compute_gradients(
        self,
        edits: Sequence[Edit],
        pairs: Int[np.ndarray, "batch"],
        compute_slopes: Callable[[Float[np.ndarray, "edit side pair"]], Float[np.ndarray, "edit side pair"]],
        parameters: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        """Differentiate a loss on `pairs`. `compute_slopes` maps the edited scores to the loss's slopes."""
        spans = np.flatnonzero(np.isin(self.text_indices % len(self.pairs), pairs))
        scores, (edit_indices, predictions, computed) = self.trace.score_edits_with_grad(
            self.context.runner, edits, spans
        )
        text_slopes = compute_slopes(self.reduce_to_values(scores[1:])).reshape(len(edits), -1)
        sequence_slopes = np.array([self.plan.compute_slopes(sums.copy) for sums in self.sum_per_sequence(scores[1:])])
        sequences = np.repeat(self.spans[1], self.scored.counts)[predictions]
        weights = text_slopes[edit_indices, self.plan.texts[sequences]] * sequence_slopes[edit_indices, sequences]
        return compute_gradients(computed, self.context.adapter.to_tensor(weights, computed.dtype), parameters)

    def get_features(self, spans: Int[np.ndarray, "span"], locations: Sequence[HookLocation]) -> Features:
        if cached_features := self.trace.get_features(locations):
            return cached_features
        rows, tables = self._features_by_spans.get(spans.tobytes(), (spans, {}))
        if missing := [location for location in locations if location not in tables]:
            rows, new_tables = super().get_features(spans, missing)
            self._features_by_spans[spans.tobytes()] = rows, (tables := tables | new_tables)
        return rows, tables
