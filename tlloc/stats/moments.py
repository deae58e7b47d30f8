"""Running means and variances, so that a contrast needs no stored activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float

# Only operations common to numpy and torch are used, so moments accumulate on any device.
Array = Any

_CHUNK_ELEMENTS = 2**20
_MIN_CHUNK_ROWS = 16


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviations of a sample. `a + b` pools two samples."""

    count: Any = 0  # a number, or one for each resample
    mean: Float[Array, "..."] = 0.0
    squares: Float[Array, "..."] = 0.0

    @classmethod
    def from_sample(cls, sample: Float[Array, "observation ..."]) -> Moments:
        mean = sample.mean(0)
        deviations = sample - mean
        deviations *= deviations
        return cls(len(sample), mean, deviations.sum(0))

    def __add__(self, other: Moments) -> Moments:
        # Chan, Golub and LeVeque's update avoids the catastrophic cancellation of raw sums of squares.
        if not other.count:
            return self
        count = self.count + other.count
        delta = other.mean - self.mean
        squares = self.squares + other.squares + delta * delta * (self.count * other.count / count)
        return Moments(count, self.mean + delta * (other.count / count), squares)

    @property
    def variance(self) -> Float[Array, "..."]:
        return self.squares / (self.count - 1)


@dataclass(frozen=True)
class ContrastMoments:
    """The moments of good and of bad sentences and, if they are paired, of good minus bad."""

    good: Moments = Moments()
    bad: Moments = Moments()
    difference: Moments = Moments()

    def __add__(self, other: ContrastMoments) -> ContrastMoments:
        return ContrastMoments(self.good + other.good, self.bad + other.bad, self.difference + other.difference)

    def map(self, function: Callable[[Array], Array]) -> ContrastMoments:
        """Apply `function` to every array."""
        moments = (self.good, self.bad, self.difference)
        return ContrastMoments(
            *(Moments(m.count, function(m.mean), function(m.squares)) if m.count else m for m in moments)
        )


def make_row_chunks(n_rows: int, row_size: int) -> list[slice]:
    """Split `n_rows` rows of `row_size` elements into slices whose float64 copy fits in the CPU cache."""
    step = max(_CHUNK_ELEMENTS // row_size, _MIN_CHUNK_ROWS)
    return [slice(start, start + step) for start in range(0, n_rows, step)]
