"""The model, protocol and stimuli from which a result was computed."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Int
lazy import pandas as pd

from tlloc.core.errors import NotApplicableError
from tlloc.core.protocol import Protocol
from tlloc.core.storage import storable
from tlloc.results.interface import Result
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.units.model_info import ModelInfo
from tlloc.units.selection import Selection, make_source_labels


@storable(field_names={"stimuli": "pairs"})
@dataclass(frozen=True)
class Provenance:
    """`left_out` counts further pairs or texts that were given, but in which a region that was asked for is empty."""

    model: ModelInfo
    protocol: Protocol
    stimuli: Stimuli
    left_out: int = 0

    @property
    def pairs(self) -> Pairs:
        if not isinstance(self.stimuli, Pairs):
            raise NotApplicableError(
                "This needs a result of minimal pairs, and this one was computed on Texts, which are in .stimuli. "
                "Compute it on tlloc.Pairs(good, bad)."
            )
        return self.stimuli

    @staticmethod
    def _migrate_fields(stored_fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version <= 2 and stored_fields["model"].masked:
            return stored_fields | {"protocol": replace(stored_fields["protocol"], masking="token")}
        return stored_fields


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Result):
    """A result of running one model on one set of pairs or texts."""

    provenance: Provenance

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def model(self) -> ModelInfo:
        return self.provenance.model

    @property
    def protocol(self) -> Protocol:
        return self.provenance.protocol

    @property
    def stimuli(self) -> Stimuli:
        """The `Pairs` or `Texts` that the model ran on."""
        return self.provenance.stimuli

    @property
    def pairs(self) -> Pairs:
        """The stimuli of a result of pairs."""
        return self.provenance.pairs

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds data alone, as a saved result does."""
        return vars(self) | {f.name: None for f in dataclasses.fields(self) if not f.metadata.get("saved", True)}

    @property
    def _distinct_indices(self) -> Int[np.ndarray, "distinct"]:
        """The indices of the distinct pairs. Repeats add no evidence."""
        return self.stimuli.distinct_indices

    def _make_sentence_frame(self) -> pd.DataFrame:
        labels = ["good"] * len(self.pairs.good) + ["bad"] * len(self.pairs.bad)
        return pd.DataFrame({"sentence": self.pairs.good + self.pairs.bad, "label": labels})

    def _make_stimuli_frame(self, **columns: object) -> pd.DataFrame:
        """Return the stimuli's table with `columns` added. Metadata of the same name gets a suffix."""
        frame = self.stimuli.to_frame()
        return frame.rename(columns={name: f"{name}_metadata" for name in columns}).assign(**columns)

    def _get_header_labels(self) -> dict[str, str]:
        return make_source_labels(self.model, [Selection(self.stimuli, self.protocol, ())])
