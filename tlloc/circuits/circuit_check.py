"""The result of testing how well a circuit reproduces its model."""

from collections.abc import Mapping
from dataclasses import dataclass

lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.interventions.patching import Patching
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class CircuitCheck(Measurement):
    """How well a circuit reproduces its model, as `check_circuit` measures it.

    Attributes:
        curves: For "circuit", "attribution" and "random", the patches of increasing numbers of edges.
        corrupted: The whole model with only the circuit corrupted.
    """

    curves: Mapping[str, tuple[Patching, ...]]
    corrupted: Patching

    @property
    def restored(self) -> Patching:
        """The patch of the whole circuit, with every other edge corrupted."""
        return self.curves["circuit"][-1]

    @property
    def faithfulness(self) -> float:
        return float(self.restored.values)

    @property
    def error(self) -> float:
        return float(self.restored.error)

    @property
    def completeness(self) -> float:
        """The share of the gap that the model loses without the circuit.

        This is no test of the circuit, and no display shows it: one edge out of the embedding can score 1.
        """
        return float(self.corrupted.values)

    def to_frame(self) -> pd.DataFrame:
        """A row for each set of edges, with 95% intervals. A custom metric has no accuracy."""
        rows = []
        for name, curve in self.curves.items():
            for patching in curve:
                measures = {
                    "faithfulness": (patching.values, *patching.interval),
                    "error": (patching.error, *patching.error_interval),
                }
                if patching.intact.has_accuracy:
                    measures["accuracy"] = patching.accuracy, *patching.accuracy_interval
                row: dict[str, object] = {"set": name, "edges": len(patching.units or ())}
                for measure, (value, low, high) in measures.items():
                    row |= {measure: float(value), f"{measure}_low": float(low), f"{measure}_high": float(high)}
                rows.append(row)
        return pd.DataFrame(rows)
