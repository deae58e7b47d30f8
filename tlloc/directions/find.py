"""Fits a direction for every layer and region."""

from tlloc.core.errors import check_choice, check_count
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.directions.directions import Directions
from tlloc.directions.paired import fit_paired_directions
from tlloc.directions.unpaired import fit_unpaired_directions
from tlloc.models.identity import Model
from tlloc.scoring.model_context import ModelContext
from tlloc.stimuli.pairs import Pairs, Stimuli, as_stimuli
from tlloc.units.sites import SITES

_METHODS = ("mean_difference", "svd", "probe", "das")


@locks_model
def find_directions(
    model: Model,
    pairs: Stimuli,
    site: str = "resid",
    *,
    method: str = "mean_difference",
    label: str | None = None,
    rank: int = 1,
    steps: int = 40,
    controls: bool = True,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> Directions:
    """Fit a direction for each layer and region, at the region's last token.

    Test them on other texts, with `CachedRun.patch` or `sweep_steering`. A cell whose activations have no difference to
    fit is empty.

    Args:
        pairs: Minimal pairs; two lists, as `Pairs(first, second, paired=False)`; or `Texts` with a `label`. Unpaired
            texts without regions are read at their last token. They are refused if their classes' means are
            indistinguishable in every cell.
        method: "mean_difference" is the difference of the two classes' means. Without a label, it and "probe" are
            refused if good minus bad is indistinguishable from zero in every cell, as when each form is the good one
            equally often. "svd" is the first singular vectors of the pairs' differences, whichever side is good.
            "probe" is a logistic regression. "das", distributed alignment search, learns the direction whose patch best
            restores the right answer. "svd" and "das" need minimal pairs.
        label: A metadata column that sorts the texts (of minimal pairs, the good ones) into two classes. Without it,
            the classes are good and bad.
        rank: The number of dimensions, for "das" and "svd".
        steps: The number of steps of gradient descent in DAS, each on 4 pairs.
        controls: Whether to fit DAS to arbitrary answers too, for its selectivity. That doubles the time.
    """
    stimuli = as_stimuli(pairs)
    check_choice("site", site, SITES)
    check_choice("method", method, _METHODS)
    for name, count, minimum in (("rank", rank, 1), ("steps", steps, 1), ("seed", seed, 0)):
        check_count(name, count, minimum)
    context = ModelContext(model, protocol)
    if isinstance(stimuli, Pairs) and stimuli.paired:
        return fit_paired_directions(context, stimuli, site, method, label, rank, steps, controls, seed)
    return fit_unpaired_directions(context, stimuli, site, method, label, rank, seed)
