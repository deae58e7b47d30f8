"""Opens saved results."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tlloc.core import storage
from tlloc.core.files import PathLike
from tlloc.study.result import STUDY_FILE, Study


def load(path: PathLike) -> Any:
    """Open any result that `save` wrote, or a study's directory. Needs no model, and runs no code from the file."""
    path = Path(path).expanduser()
    file = path / STUDY_FILE if path.is_dir() else path
    result = storage.read(file)
    return replace(result, folder=str(file.resolve().parent)) if isinstance(result, Study) else result
