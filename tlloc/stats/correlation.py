"""Correlations that return None instead of NaN for constant input or fewer than three values."""

import numpy as np
from jaxtyping import Float
lazy from scipy.stats import rankdata


def compute_correlation(x: Float[np.ndarray, "n"], y: Float[np.ndarray, "n"]) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 2 and np.ptp(x) and np.ptp(y) else None


def compute_rank_correlation(x: Float[np.ndarray, "n"], y: Float[np.ndarray, "n"]) -> float | None:
    return compute_correlation(rankdata(x), rankdata(y))
