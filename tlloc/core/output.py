"""A command's output directory, in which it replaces or deletes only the files that it wrote."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import filelock

from tlloc.core.errors import InputError, format_name_list
from tlloc.core.files import TEMPORARY_FILE_PATTERN, make_write_error, replace_atomically

MANIFEST = ".tlloc-files"
LOCK_FILE = ".tlloc-lock"
_MANIFEST_HEADER = "# The SHA-256 of each file that tlloc wrote here. It replaces and deletes no others."


class OutputDirectory:
    """A file is owned while its SHA-256 matches the manifest, so a file that the user edited is protected too.

    Args:
        patterns: Globs for all the files that the command may write.
        list_legacy_files: For a directory without a manifest, maps each file that tlloc may have written to the
            prefix of its contents.
    """

    def __init__(
        self, path: Path, patterns: Collection[str], list_legacy_files: Callable[[Path], Mapping[str, str]]
    ) -> None:
        self.path = path
        self._patterns = patterns
        self._list_legacy_files = list_legacy_files
        self._start_time = time.time()
        self._entries: set[str] = set()
        self._written_names: set[str] = set()

    def check_conflicts(self) -> None:
        """Read the manifest, and raise if a file that matches `patterns` is not in it. Writes nothing."""
        if (self.path / MANIFEST).exists():
            header, *lines = (self.path / MANIFEST).read_text(encoding="utf-8", errors="replace").split("\n")
            if header != _MANIFEST_HEADER:
                raise self._make_conflict_error([MANIFEST])
        else:
            prefixes = self._list_legacy_files(self.path)
            lines = [self._make_entry(name) for name in prefixes if _starts_with(self.path / name, prefixes[name])]
        self._entries = {line for line in lines if line and line == self._make_entry(line.partition("  ")[2])}
        if conflicts := [name for name in self._list_matching_files() if not self._is_owned(name)]:
            raise self._make_conflict_error(conflicts)

    @contextmanager
    def lock(self, subdirectories: Iterable[str] = ()) -> Iterator[OutputDirectory]:
        """Create the directory and hold its exclusive lock, or raise at once if another command holds it.

        The operating system releases the lock when its process ends, so a killed command leaves no stale lock.
        """
        directories = [self.path, *(self.path / name for name in subdirectories)]
        if not os.path.lexists(self.path / LOCK_FILE):
            self.check_conflicts()  # so that a refusal leaves no lock file among the user's files
        for directory in directories:
            _create_writable_directory(directory)
        file_lock = filelock.FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            file_lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Output directory {self.path} is locked by another tlloc command that is still running. Wait for it "
                "to finish, or choose another directory."
            ) from None
        try:
            self.check_conflicts()  # the manifest can change until the lock is held
            yield self
        finally:
            file_lock.release()

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        """Call `writer` on a temporary path, and move its output to `name`. Requires `lock`."""
        with tempfile.TemporaryDirectory() as staging_directory:
            writer(staged_file := Path(staging_directory) / Path(name).name)
            if os.path.lexists(self.path / name) and not self._is_owned(name):
                raise self._make_conflict_error([name])
            # The manifest gets the new hash first and keeps the old one, so it is valid wherever the process is killed.
            self._entries.add(self._make_entry(name, staged_file))
            with replace_atomically(self.path / MANIFEST) as temporary_path:
                temporary_path.write_text("\n".join([_MANIFEST_HEADER, *sorted(self._entries), ""]), encoding="utf-8")
            with replace_atomically(self.path / name) as temporary_path:
                shutil.copyfile(staged_file, temporary_path)
        self._written_names.add(name)

    def remove_outdated(self) -> None:
        """Delete the files that an earlier run wrote and this one did not, and a killed run's temporary files."""
        file_types = {(Path(pattern).parent, Path(pattern).suffix) for pattern in self._patterns}
        for name in {entry.partition("  ")[2] for entry in self._entries} - self._written_names:
            # The top level may also hold the files of another command.
            is_from_this_command = name in self._patterns or (
                "/" in name and (Path(name).parent, Path(name).suffix) in file_types
            )
            if is_from_this_command and self._is_owned(name):
                (self.path / name).unlink()
        for temporary_path in (*self.path.glob(TEMPORARY_FILE_PATTERN), *self.path.glob(f"*/{TEMPORARY_FILE_PATTERN}")):
            with suppress(FileNotFoundError):
                if temporary_path.stat().st_mtime < self._start_time:
                    temporary_path.unlink()

    def _list_matching_files(self) -> list[str]:
        """Match case-insensitively, as many file systems do."""
        directories = filter(Path.is_dir, {(self.path / pattern).parent for pattern in self._patterns})
        names = (file.relative_to(self.path).as_posix() for directory in directories for file in directory.iterdir())
        return sorted(
            name for name in names if any(Path("/", name.lower()).match(f"/{pattern}") for pattern in self._patterns)
        )

    def _is_owned(self, name: str) -> bool:
        return self._make_entry(name) in self._entries

    def _make_entry(self, name: str, file: Path | None = None) -> str:
        file = file or self.path / name
        if file.is_symlink() or not file.is_file():
            return ""
        with file.open("rb") as contents:
            return f"{hashlib.file_digest(contents, 'sha256').hexdigest()}  {name}"

    def _make_conflict_error(self, names: list[str]) -> InputError:
        return InputError(
            "The output directory contains files that tlloc did not write, or that have been edited since: "
            f"{format_name_list([self.path / name for name in names])}. Move or rename them, or choose another "
            "directory."
        )


def _create_writable_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise make_write_error(directory, error) from error


def _starts_with(file: Path, prefix: str) -> bool:
    return file.is_file() and file.read_bytes().startswith(prefix.encode())
