"""Damage: by how much an edit, made at every position but BOS, raises the loss on unrelated text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tlloc.core.errors import InputError, format_excerpt
from tlloc.core.progress import make_progress_bar
from tlloc.engine import ScoredSpans, Span, Trace, estimate_trace_bytes
from tlloc.interventions.editor import Editor
from tlloc.interventions.intervention import Intervention
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.plan import make_scored_spans, make_sentence_span
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.text import is_bundled
from tlloc.stimuli.words import canonicalize_text
from tlloc.units.sets import Units

Text = str | Iterable[str] | None

_MASKED_STRIDE = 4  # a masked model takes a pass for each token, so it is scored on some of them
_MAX_CACHED_BYTES = 2**29  # of the clean pass over the text, from which later calls resume


@dataclass(frozen=True)
class InterventionPlan:
    """A set of units, its controls, and the intervention to apply to them."""

    units: Units
    controls: tuple[Units, ...]
    intervention: Intervention
    reference: Stimuli | None
    seed: int

    def make_editor(self, context: ModelContext, *, controls: bool = True) -> Editor:
        return Editor(
            context, [self.units, *(self.controls if controls else ())], self.intervention, self.reference, self.seed
        )


class DamageMeter:
    """Lazily measures the damage of the sets that one call edited. They share the clean pass."""

    def __init__(self, context: ModelContext, passages: tuple[str, ...], plans: Sequence[InterventionPlan]) -> None:
        self._handle = context.make_handle()
        self._passages = passages
        self._plans = plans

    @cached_property
    def unit_damages(self) -> list[float]:
        with self._handle.open("Damage") as context:
            return _measure_damages(
                context, self._passages, [plan.make_editor(context, controls=False) for plan in self._plans], 0
            )

    def compute_control_damages(self, plan_index: int) -> list[float]:
        with self._handle.open("Damage") as context:
            return _measure_damages(context, self._passages, [self._plans[plan_index].make_editor(context)], 1)


@dataclass(frozen=True)
class DamageMeterEntry:
    """The damage of one of a meter's plans."""

    meter: DamageMeter
    plan_index: int

    def get_unit_damage(self) -> float:
        return self.meter.unit_damages[self.plan_index]

    def get_control_damages(self) -> list[float]:
        return self.meter.compute_control_damages(self.plan_index)


def _measure_damages(
    context: ModelContext, passages: tuple[str, ...], editors: Sequence[Editor], first: int
) -> list[float]:
    """Measure the rise in loss, in nats per token, under each editor's edits from the `first` on."""
    spans, span_passages = make_text_spans(context, passages)

    def record_trace() -> Trace:
        scored = ScoredSpans(context.runner, spans)
        locations = [("resid", layer) for layer in range(context.info.n_layers)]
        fits_cache = (
            estimate_trace_bytes(context.adapter, int(scored.input_lengths.sum()), locations) <= _MAX_CACHED_BYTES
        )
        with make_progress_bar("Scoring unrelated text", len(spans)) as progress:
            return Trace(context.runner, scored, locations if fits_cache else ()).record(context.runner, progress)

    trace = context.get_or_compute("intact text", spans, record_trace)
    edits = [edit for editor in editors for edit in editor.make_text_edits(trace.scored, span_passages)[first:]]
    with make_progress_bar("Measuring damage", len(spans) * len(edits)) as progress:
        scores = trace.score_edits(context.runner, edits, progress)
    return list((scores[0] - scores[1:]).mean(axis=1).tolist())


def make_text_spans(context: ModelContext, passages: tuple[str, ...]) -> tuple[list[Span], list[str]]:
    """Return the spans of `passages`, and each span's passage.

    Bundled passages are truncated to fit a very short context length; the user's never are.
    """
    sequences = [
        make_sentence_span(context, tokens)
        for tokens in context.tokenizer.encode(passages, truncate=is_bundled(passages))
    ]
    for passage, sequence in zip(passages, sequences, strict=True):
        if sequence.start == sequence.stop:
            raise InputError(
                f"The passage {format_excerpt(passage)} is a single token, with no score. Remove it from text."
            )
    spans, passage_indices = make_scored_spans(context, sequences)
    stride = _MASKED_STRIDE if context.info.masked else 1
    return spans[::stride], [passages[index] for index in passage_indices[::stride]]


def check_text_is_held_out(units: Units, passages: tuple[str, ...]) -> None:
    selection_passages = {canonicalize_text(passage) for selection in units.selections for passage in selection.text}
    if leaked_passages := [
        passage for passage in passages if selection_passages and canonicalize_text(passage) in selection_passages
    ]:
        raise InputError(
            f"These units were chosen to spare {format_excerpt(min(leaked_passages))}, so their damage to it would "
            "look too small. Give text= other passages than those that you gave to attribute."
        )
