"""The results of the logit lens and of direct effects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd
lazy import xarray as xr

from tlloc.core.errors import ModelUnavailableError
from tlloc.core.storage import make_transient_field, storable
from tlloc.stats.intervals import compute_margin_of_error
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.units.grid import Grid
from tlloc.units.provenance import Measurement
from tlloc.units.selection import Selection
from tlloc.units.sets import Units


@dataclass(frozen=True, eq=False, repr=False)
class Decoded(Measurement):
    """A score for each text, at each part of a model. The item axes are side and pair or, for `Texts`, text."""

    scores: Float[np.ndarray, "..."]

    @property
    def margins(self) -> Float[np.ndarray, "item *part"]:
        """Each text's score, each good prompt's, or each good sentence's minus the bad one's (see `Scores.margin`)."""
        if not isinstance(self.stimuli, Pairs):
            return self.scores
        return np.asarray(self.scores[0] - self.scores[1]) if self.pairs.answers is None else self.scores[0]

    @property
    def values(self) -> Float[np.ndarray, "*part"]:
        """The mean margin."""
        return np.asarray(self.margins.mean(axis=0))

    def to_xarray(self) -> xr.DataArray:
        """Every score, on labelled axes."""
        return self._label_axes(self.scores, "unit").rename("score")

    def _label_axes(self, array: np.ndarray, last_axis: str) -> xr.DataArray:
        is_paired = isinstance(self.stimuli, Pairs)
        axes = (*(("side", "pair") if is_paired else ("text",)), "layer", last_axis)[: array.ndim]
        labels = {axis: range(size) for axis, size in zip(axes, array.shape, strict=True)}
        return xr.DataArray(array, {**labels, **({"side": ["good", "bad"]} if is_paired else {})}, axes)

    def to_frame(self) -> pd.DataFrame:
        """A row for each part, with the mean margin and its 95% interval and, for pairs, each side's mean score."""
        scores = self.to_xarray()
        dataset = scores.mean("pair").to_dataset("side") if "pair" in scores.dims else scores[0].to_dataset()
        means = dataset.to_dataframe().reset_index().drop(columns=["text", "score"], errors="ignore")
        distinct_margins = np.moveaxis(self.margins[self._distinct_indices], 0, -1)
        centre = distinct_margins.mean(axis=-1).ravel()
        margin = compute_margin_of_error(distinct_margins).ravel()
        frame = means.assign(value=self.values.ravel(), low=centre - margin, high=centre + margin)
        return frame.dropna(subset="value", ignore_index=True)


@storable
@dataclass(frozen=True, eq=False)
class TopTokens:
    """Each layer's likeliest tokens at one position of each text, the likeliest first. Good texts precede bad ones.

    Attributes:
        pieces: The text of each distinct id, in ascending order of id.
        at_difference: Whether they predict the first token in which partners differ, and not the one after the text.
    """

    ids: Int[np.ndarray, "text layer rank"]
    probabilities: Float[np.ndarray, "text layer rank"]
    pieces: tuple[str, ...]
    at_difference: bool

    @property
    def tokens(self) -> np.ndarray:
        """`ids` as text."""
        return np.array(self.pieces, dtype=object)[np.unique(self.ids, return_inverse=True)[1]]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(Decoded):
    """Scores with each block's output sent straight to the final norm and the unembedding. `values` is by layer."""

    metric: str
    known_top_tokens: dict[str, TopTokens] = field(default_factory=dict)  # of "all" items, and of the "first"
    decode_top_tokens: Callable[[Stimuli], TopTokens] | None = make_transient_field()

    def get_top_tokens(self) -> pd.DataFrame:
        """Return a row for each text, layer and rank, with a predicted token and its probability.

        The prediction is of the token after each text or prompt or, for pairs of sentences, of the first token in
        which they differ. For pairs it is computed on first use, which needs the model to be loaded and unchanged.
        """
        top = self._get_or_decode("all", self.stimuli)
        frame = self._label_axes(top.ids.reshape(*self.scores.shape, -1), "rank").to_dataframe("token_id").reset_index()
        return frame.assign(rank=frame["rank"] + 1, token=top.tokens.ravel(), probability=top.probabilities.ravel())

    def get_first_top_tokens(self) -> TopTokens | None:
        """Return top tokens that begin with the first text's, or None if the model is needed and unavailable."""
        try:
            return self.known_top_tokens.get("all") or self._get_or_decode("first", self.stimuli[:1])
        except ModelUnavailableError:
            return None

    def _get_or_decode(self, key: str, stimuli: Stimuli) -> TopTokens:
        if key not in self.known_top_tokens:
            if self.decode_top_tokens is None:
                raise ModelUnavailableError("This logit lens was saved without its top tokens. Compute it again.")
            self.known_top_tokens[key] = self.decode_top_tokens(stimuli)
        return self.known_top_tokens[key]

    def _compute_lazy_fields(self) -> None:
        self._get_or_decode("all", self.stimuli)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects(Decoded):
    """Each unit's direct contribution to the logit difference, in nats.

    For `Texts` with a single answer, that is the answer's logit minus the mean logit over the vocabulary.
    The scale of each norm, and of a soft cap on the logits, is held at its value on the prompt. `values` is layer by
    unit, and NaN where a layer has no such unit. What a unit does through later blocks is not in it;
    patching finds that.

    Attributes:
        other_parts: The direct effect of everything else, such as "embedding", "MLPs" and "biases". With `scores`
            (for "resid", the last layer's) they sum to each prompt's score. Empty up to format version 3.
    """

    site: str
    other_parts: Mapping[str, Float[np.ndarray, "*item"]] = field(default_factory=dict)

    def top(self, percent: float | None = None, *, n: int | None = None) -> Units:
        """Return the units that add the most to the logit difference."""
        grid = Grid(self.model, (self.site,))
        count = min(grid.resolve_unit_count(percent, n), grid.size)
        units = grid.get_units_at(np.argsort(-self.values, axis=None, kind="stable")[:count])
        return Units(units, self.model, [Selection(self.stimuli, self.protocol, grid.sites)])
