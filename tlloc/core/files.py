"""Atomic file writes, and CSV output that is safe from formula injection."""

import csv
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import pandas as pd

PathLike = str | os.PathLike[str]

TEMPORARY_FILE_PATTERN = ".tlloc-*.part"

PAGE_HEAD = '<!doctype html><meta charset="utf-8"><title>tlloc</title><link rel="icon" href="data:,">'
_FORMULA_PREFIX = re.compile(r"[\s']*[=+\-@]")


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block exits without an exception."""
    target = Path(path).expanduser().resolve()
    temporary_path = target.with_name(TEMPORARY_FILE_PATTERN.replace("*", uuid.uuid4().hex))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        # Preserve the existing file's mode, or use the default. Some writers would restrict it to the owner.
        permissions = (target if target.exists() else temporary_path).stat().st_mode
        yield temporary_path
        temporary_path.chmod(permissions)
        temporary_path.replace(target)
    except OSError as error:
        raise make_write_error(target, error) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def make_write_error(path: Path, error: OSError) -> OSError:
    """Return an error of the same type as `error` that names `path` instead of the temporary file."""
    cause = error.strerror or str(error)
    if parent_file := next((parent for parent in path.parents if os.path.isfile(parent)), None):  # noqa: PTH113 (never raises)
        cause = f"{parent_file} is a file, not a directory"
    return type(error)(f"Cannot write to {path} ({cause}). Fix that, or choose another path.")


def write_page(body: str, path: PathLike) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(PAGE_HEAD + body, encoding="utf-8")


def write_csv(frame: pd.DataFrame, path: PathLike) -> None:
    """Write `frame` as CSV, with formulas escaped. The byte-order mark makes Excel read it as UTF-8."""
    escaped = frame.map(_escape_formula).rename(columns=_escape_formula)
    with replace_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)


def format_csv_prefix(columns: Iterable[str]) -> str:
    """Return the prefix that `write_csv` writes for a table whose first columns are `columns`."""
    return "\ufeff" + ",".join(f'"{name}"' for name in columns)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the leading apostrophe that prevents a spreadsheet from evaluating `cell` as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell, 1) else cell
