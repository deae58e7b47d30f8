"""Similarity between languages, from the URIEL database or a user-supplied table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.errors import InputError, NotApplicableError, format_missing_extra_message, format_name_list
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.sources import TableOpener
from tlloc.stimuli.readers.table import Table, normalize_header

_LANGUAGE_COLUMNS = ("language", "language1", "lang1", "l1", "languagea")
_OTHER_COLUMNS = ("other", "language2", "lang2", "l2", "languageb")
# Maps each column name to whether the column holds a distance.
_SYNTAX_COLUMNS = {
    "similarity": False,
    "syntacticsimilarity": False,
    "distance": True,
    "syntacticdistance": True,
    "syntacticdist": True,
}
_FAMILY_COLUMNS = {"relatedness": False, "samefamily": False, "geneticdistance": True, "geneticdist": True}

# Minimum known features, of URIEL's 103. Unknown features count as absent, so with fewer the similarity would mostly
# reflect missing data.
_MIN_KNOWN_FEATURES = 30


def language_similarity(languages: Iterable[str] | None = None, table: Any = None) -> pd.DataFrame:
    """Return a row for each pair of languages, with their syntactic `similarity` and, if known, `relatedness`.

    Args:
        languages: ISO 639-3 codes. Those that the source does not know are left out.
        table: A file or a DataFrame with the columns language, other, and similarity or distance; and
            optionally relatedness. Without one, URIEL is read, which needs the extra `languages`.
    """
    requested = None if languages is None else set(languages)
    if table is None:
        if requested is None:
            raise InputError("URIEL has thousands of languages. Name those that you want, as in ['eng', 'deu'].")
        return pd.DataFrame(_read_uriel(sorted(requested)))
    rows = _read_table(TableOpener(_SimilarityColumns()).open_table(table), requested)
    frame = pd.DataFrame(rows, columns=["language", "other", "similarity", "relatedness"])
    return frame if frame["relatedness"].notna().any() else frame.drop(columns="relatedness")


def _read_uriel(codes: list[str]) -> dict[str, Any]:
    # Read the arrays directly: importing urielplus would copy files within its installation directory.
    if (spec := find_spec("urielplus")) is None or spec.origin is None:
        raise NotApplicableError(
            format_missing_extra_message("Without a table of your own, syntactic similarity", "languages")
        )
    directory = Path(spec.origin).parent / "database" / "original_uriel"
    syntax = _read_features(directory / "features.npz", "S_", codes)
    family = _read_features(directory / "family_features.npz", "F_", codes)
    known_indices = np.flatnonzero((syntax >= 0).sum(axis=1) >= _MIN_KNOWN_FEATURES)
    first, second = known_indices[np.array(np.triu_indices(len(known_indices), 1))]
    names = np.array(codes, dtype=object)
    similarity = 1 - np.arccos(_compute_cosines(syntax)[first, second]) / (math.pi / 2)
    return {
        "language": names[first],
        "other": names[second],
        "similarity": similarity,
        "relatedness": _compute_cosines(family)[first, second],
    }


def _read_features(file: Path, prefix: str, codes: list[str]) -> Float[np.ndarray, "language feature"]:
    """Return the maximum over sources of each feature that starts with `prefix`, or -1 where it is unknown."""
    with np.load(file, allow_pickle=False) as uriel:
        rows = {code: row for row, code in enumerate(uriel["langs"].tolist())}
        features = uriel["data"][[rows.get(code, 0) for code in codes]][:, np.char.startswith(uriel["feats"], prefix)]
    return np.where(np.isin(codes, list(rows))[:, None], features.max(axis=-1), -1.0)


def _compute_cosines(vectors: Float[np.ndarray, "language feature"]) -> Float[np.ndarray, "language language"]:
    features = vectors.clip(min=0).astype(np.float64)
    unit_vectors = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    # Rounded, so that equal cosines tie on every machine.
    return np.asarray((unit_vectors @ unit_vectors.T).round(10).clip(0, 1))


@dataclass(frozen=True)
class _SimilarityColumns(Columns):
    def matches_header(self, cells: Iterable[object]) -> bool:
        names = set(map(normalize_header, cells))
        return all(names.intersection(aliases) for aliases in (_LANGUAGE_COLUMNS, _OTHER_COLUMNS, _SYNTAX_COLUMNS))


def _read_table(table: Table, requested: set[str] | None) -> list[tuple[str, str, float, float]]:
    names = [normalize_header(name) for name in table.names]
    column_indices = [
        [i for i, name in enumerate(names) if name in aliases]
        for aliases in (_LANGUAGE_COLUMNS, _OTHER_COLUMNS, _SYNTAX_COLUMNS, _FAMILY_COLUMNS)
    ]
    if any(len(columns) != 1 for columns in column_indices[:3]) or len(column_indices[3]) > 1:
        raise InputError(
            f"{table.source} must have one column each called language, other, and similarity or distance. "
            + (f"It has {format_name_list(table.names)}." if table.has_header else "No row has those names.")
        )
    code_by_lowercase = {code.lower(): code for code in requested or ()}
    first, second = (
        [code_by_lowercase.get(code.lower(), code) for code in table.get_texts(columns[0])]
        for columns in column_indices[:2]
    )
    is_missing = table.columns[names.index("hasmissingsyntax")] if "hasmissingsyntax" in names else [False] * len(first)

    def parse_value(columns: list[int], index: int) -> float:
        if not columns or is_blank(cell := table.columns[columns[0]][index]):
            return math.nan
        text = str(cell).strip().lower().replace(",", ".")
        try:
            value = float({"true": "1", "false": "0"}.get(text, text))
        except ValueError:
            raise table.make_row_error(
                index, f"{table.names[columns[0]]!r} holds {cell!r}. Give a number, or nothing."
            ) from None
        return 1 - value if (_SYNTAX_COLUMNS | _FAMILY_COLUMNS)[names[columns[0]]] else value

    rows: dict[tuple[str, ...], tuple[float, float]] = {}
    for index, pair in enumerate(zip(first, second, strict=True)):
        values = parse_value(column_indices[2], index), parse_value(column_indices[3], index)
        is_usable = pair[0] != pair[1] and math.isfinite(values[0]) and str(is_missing[index]).strip().lower() != "true"
        if is_usable and not math.isclose(rows.setdefault(tuple(sorted(pair)), values)[0], values[0]):
            raise table.make_row_error(
                index, f"{pair[0]} and {pair[1]} have another similarity in an earlier row. Keep one."
            )
    if not rows:
        raise InputError(f"{table.source} has no similarities. Add a row for each pair of languages.")
    return [(a, b, *values) for (a, b), values in sorted(rows.items()) if requested is None or {a, b} <= requested]
