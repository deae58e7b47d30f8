"""A study's finished parts: a file for each, named by its key."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tlloc
from tlloc.core import storage
from tlloc.core.errors import InputError
from tlloc.models.sources import get_loading_version, is_known_gated
from tlloc.study.result import get_part_path


class Store:
    def __init__(self, study_directory: Path) -> None:
        self._directory = study_directory

    def get(self, key: str) -> Any:
        return storage.read_if_valid(self._get_path(key))

    def has(self, key: str) -> bool:
        """Return whether `key` is stored. A corrupt file counts as missing, so the part is recomputed."""
        return storage.is_valid_file(self._get_path(key))

    def put(self, key: str, value: object) -> None:
        storage.write(value, self._get_path(key), {})

    def identify_model(self, name: str, revision: str | None, *, remember: bool) -> tuple[str, int, bool]:
        """Return a model's commit, loading version and `is_known_gated`; if it is unreachable, the stored ones."""
        key = "model-" + hashlib.sha256(json.dumps([name, revision]).encode()).hexdigest()[:32]
        directory = Path(name).expanduser()
        previous = self.get(key)
        # A directory's digest reads all its weights, so it is recomputed only if a file's metadata changed.
        files = sorted(directory.iterdir()) if directory.is_dir() else []
        stamp = str([(f.name, (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files if f.is_file()])
        # an adapter's base model is stored elsewhere
        files = [] if (directory / "adapter_config.json").exists() else files
        if previous and files and previous["stamp"] == stamp and "is_gated" in previous:
            return previous["commit"], previous["version"], previous["is_gated"]
        try:
            commit = tlloc.model_revision(name, revision)
            version = get_loading_version(name, revision)
            is_gated = is_known_gated(name, revision)
        except InputError:
            if previous is None:
                raise
            return previous["commit"], previous.get("version", 2), previous.get("is_gated", False)
        current = {"commit": commit, "stamp": stamp, "version": version, "is_gated": is_gated}
        if remember and current != previous:
            self.put(key, current)
        return commit, version, is_gated

    def _get_path(self, key: str) -> Path:
        return get_part_path(self._directory, key)
