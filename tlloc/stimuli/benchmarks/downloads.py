"""The remote sources of benchmarks, which download and cache files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

lazy import pooch
lazy from datasets import load_dataset
lazy from huggingface_hub import hf_hub_download
lazy from tqdm import tqdm


@dataclass(frozen=True)
class PinnedFiles:
    """Files under a URL that is pinned to a commit."""

    address: str

    def fetch(self, benchmark: str, file: str, sha256: str | None) -> Path:
        cache_path = Path(os.environ.get("TLLOC_CACHE") or pooch.os_cache("tlloc")) / benchmark / file
        with tqdm(desc=file, unit="B", unit_scale=True, total=1, delay=1, leave=False) as progress:
            downloader = pooch.HTTPDownloader(progressbar=progress, timeout=30)
            # Unlike pooch.retrieve, a Pooch object prints no advice about hashes.
            fetcher = pooch.Pooch(
                cache_path.parent, "", {cache_path.name: sha256}, {cache_path.name: self.address + quote(file)}
            )
            return Path(fetcher.fetch(cache_path.name, downloader=downloader))


@dataclass(frozen=True)
class HubFiles:
    """Files of a Hugging Face dataset."""

    address: str
    revision: str | None = None

    def fetch(self, benchmark: str, file: str, sha256: str | None) -> Path:
        return Path(hf_hub_download(self.address, file, repo_type="dataset", revision=self.revision))


@dataclass(frozen=True)
class HubConfigs:
    """A Hugging Face dataset with a configuration for each of the authors' files."""

    address: str
    revision: str | None = None

    def fetch(self, benchmark: str, file: str, sha256: str | None) -> Any:
        return load_dataset(self.address, Path(file).stem, split="train", revision=self.revision)


Remote = PinnedFiles | HubFiles | HubConfigs
