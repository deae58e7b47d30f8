"""Properties of sentences that may be confounded with grammaticality."""

from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.words import Characters, find_first_difference

# The covariates that tlloc computes. Any other name refers to a metadata column.
MEASURED = {
    "length": "token count",
    "last_token": "last token",
    "word": "differing word",
    "surprisal": "sentence surprisal",
    "word_surprisal": "surprisal of the differing word",
}


def list_measurable_covariates(pairs: Pairs) -> list[str]:
    """List the covariates that apply. Unpaired sentences have no differing word."""
    return [name for name in MEASURED if pairs.paired or name not in ("word", "word_surprisal")]


def get_metadata_columns(pairs: Pairs, name: str) -> tuple[str, ...]:
    """Return covariate `name`'s metadata columns: one per side (good_frequency, bad_frequency), or a shared one."""
    by_side = [(f"good_{name}", f"bad_{name}"), (f"{name}_good", f"{name}_bad")] if pairs.paired else []
    return next((columns for columns in [*by_side, (name,)] if set(columns) <= set(pairs.metadata)), ())


def find_differing_spans(pairs: Pairs) -> list[Characters | None]:
    """Return the character span of the first differing word of each good sentence, then of each bad one."""
    pairs.check_paired("Finding the differing word")
    good, bad = zip(*(find_first_difference(*pair) for pair in pairs), strict=True)
    return [*good, *bad]


def find_first_differing_words(pairs: Pairs) -> list[str]:
    spans = find_differing_spans(pairs)
    return [
        text[slice(*span)].lower() if span else "" for text, span in zip(pairs.good + pairs.bad, spans, strict=True)
    ]
