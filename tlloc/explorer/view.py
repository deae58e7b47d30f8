"""The state of an explorer's controls."""

from dataclasses import dataclass

RANKINGS = ("attribution", "contrast")
MAX_TOP_UNITS = 2000  # the slider's maximum
PAGE_PAIRS = 32  # the number of held-out pairs on a unit's page


@dataclass(frozen=True)
class View:
    """The state of the controls. Units are indices into the flattened heatmap.

    Attributes:
        k: How many of the top units are selected, unless some are `picked` by hand.
        picked_on: The phenomena whose rankings those were picked from.
        unit: The unit whose page is open.
        other: The phenomenon to compare with.
        tested_on: Another phenomenon, on which to ablate the selection.
        prompt: The prompt for generation; by default the beginning of a tested sentence.
        cut: The indices of the circuit's edges that are removed.
        strength: The steering strength, in multiples of the distance between the direction's two classes.
    """

    phenomenon: str
    site: str
    ranking: str
    statistic: str
    k: int
    picked: tuple[int, ...] | None = None
    unit: int | None = None
    other: str | None = None
    tested_on: str | None = None
    prompt: str | None = None
    picked_on: tuple[str, ...] = ()
    cut: tuple[int, ...] = ()
    strength: float = 0.0

    def __post_init__(self) -> None:
        vars(self).update({name: tuple(value) for name, value in vars(self).items() if isinstance(value, list)})
