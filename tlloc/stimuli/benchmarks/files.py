"""A benchmark's files: those in its local directory if it has one, otherwise the published ones."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tlloc.core.errors import InputError
from tlloc.stimuli.benchmarks.downloads import Remote
from tlloc.stimuli.readers.sources import SUFFIXES


@dataclass(frozen=True)
class Files:
    """A benchmark's files, identified by their relative paths.

    Attributes:
        name: The directory's name under $TLLOC_DATA.
        published: Each published file, with its SHA-256 where that is known.
    """

    name: str
    directory: Path | None
    remote: Remote | None = None
    published: Mapping[str, str | None] = field(default_factory=dict)

    def list(self, suffixes: tuple[str, ...] = SUFFIXES) -> list[str]:
        if self.directory is None:
            if self.remote is None:
                raise InputError(f"{self.name} is not published for download. {self._format_remedy()}")
            return [file for file in self.published if file.endswith(suffixes)]
        paths = (path.relative_to(self.directory) for path in self.directory.rglob("*") if path.is_file())
        return sorted(path.as_posix() for path in paths if path.suffix.lower() in suffixes and not _is_ignored(path))

    def open(self, file: str) -> Any:
        """Return `file` as a path or a Dataset, either of which `read_pairs` accepts."""
        if self.directory is not None:
            return self.directory / file
        assert self.remote is not None
        try:
            return self.remote.fetch(self.name, file, self.published.get(file))
        except Exception as error:  # three libraries, and their HTTP clients, have no error class in common
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            raise InputError(
                f"Cannot download {file} of {self.name} from {self.remote.address} ({cause}). "
                f"Check the connection, or work offline. {self._format_remedy()}"
            ) from error

    def _format_remedy(self) -> str:
        if root := get_data_root():
            return f"Put its files in {root / self.name}."
        return f"Set TLLOC_DATA to a directory, and put its files in $TLLOC_DATA/{self.name}."


def get_data_root() -> Path | None:
    root = os.environ.get("TLLOC_DATA")
    return Path(root).expanduser() if root else None


def find_local_directory(name: str) -> Path | None:
    root = get_data_root()
    return root / name if root and (root / name).is_dir() else None


def _is_ignored(path: Path) -> bool:
    """Return whether `path` is a hidden file, a spreadsheet's lock file, a README or a licence."""
    is_hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)
    return is_hidden or path.stem.lower() in ("readme", "license", "licence")
