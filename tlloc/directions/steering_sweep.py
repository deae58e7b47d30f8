"""The result of `sweep_steering`."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.stimuli.positions import Positions
from tlloc.units.direction import Direction
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class SteeringSweep(Measurement):
    """The text that a model generates for each prompt at each strength of steering. `stimuli` holds the prompts.

    Attributes:
        texts: The new text, by strength and prompt.
        losses: Its mean negative log-probability per token under the unsteered model, given its prompt, in nats. NaN
            for an empty text. Incoherent text has a high loss, and repetitive text may have a low one.
        token_counts: Its number of tokens, without the end-of-text token.
        measures: What the function `measure` returned for it, if one was given.
    """

    direction: Direction
    strengths: tuple[float, ...]
    texts: tuple[tuple[str, ...], ...]
    losses: Float[np.ndarray, "strength prompt"]
    token_counts: Int[np.ndarray, "strength prompt"]
    measures: Float[np.ndarray, "strength prompt"] | None
    positions: Positions
    n_tokens: int
    temperature: float
    top_p: float
    seed: int

    def to_frame(self) -> pd.DataFrame:
        """A row for each strength and prompt."""
        prompts = self.stimuli.strings
        columns = {
            "strength": np.repeat(self.strengths, len(prompts)),
            "prompt": prompts * len(self.strengths),
            "text": [*row for row in self.texts],
            "loss": self.losses.ravel(),
            "token_count": self.token_counts.ravel(),
        }
        if self.measures is not None:
            columns["measure"] = self.measures.ravel()
        for name, values in self.stimuli.metadata.items():
            columns[f"{name}_metadata" if name in columns else name] = values * len(self.strengths)
        return pd.DataFrame(columns)
