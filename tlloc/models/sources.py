"""Locates a model's files and resolves their revision. Model libraries are imported only when needed."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache
lazy from transformer_lens.supported_models import MODEL_ALIASES

from tlloc.core.errors import InputError, find_nearest_names
from tlloc.core.files import PathLike

_MODEL_FILE_SUFFIXES = (".safetensors", ".json", ".txt", ".model")
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_VERSION_1_MODEL_TYPES = "gpt2 gpt_neox llama mistral phi3 qwen2 qwen3 gemma gemma2 gemma3 gemma3_text".split()
_GATED_MODEL_TYPES = ("llama", "mistral", "phi3", "qwen", "gemma", "olmo", "granite", "smollm")
_MANUAL_LOAD_HINT = (
    "If you trust it, load it with transformers and pass it in: tlloc.load_model(model, tokenizer=tokenizer)."
)


@dataclass(frozen=True)
class PeftAdapter:
    directory: Path
    base: ModelSource


@dataclass(frozen=True)
class ModelSource:
    """A directory, or a repository on the hub at one commit."""

    name: str
    revision: str | None
    commit: str | None  # None for a directory

    @classmethod
    def resolve(cls, name: PathLike, revision: str | None = None) -> ModelSource:
        directory = Path(name).expanduser()
        name_string = os.fspath(name)
        if (directory / _CONFIG).is_file() or (directory / _ADAPTER_CONFIG).is_file():
            if revision is not None:
                raise InputError(f"{directory} is a directory, which has no revisions. Leave revision out.")
            return cls(str(directory.resolve()), None, None)
        if (
            directory.exists()
            or not isinstance(name, str)
            or name_string.startswith((".", "~"))
            or directory.is_absolute()
        ):
            raise InputError(
                f"Cannot load the model {name_string!r}: there is no {directory / _CONFIG}. Give a directory written "
                "by save_pretrained, or a hub name that is not also the name of a file or directory here."
            )
        hub_name = (
            name_string
            if _is_cached(name_string, revision)
            else get_hub_aliases().get(name_string.lower(), name_string)
        )
        with translate_load_errors(hub_name, revision):
            try:
                config_path = hf_hub_download(hub_name, _CONFIG, revision=revision)
            except hub_errors.EntryNotFoundError:
                config_path = hf_hub_download(hub_name, _ADAPTER_CONFIG, revision=revision)
        return cls(hub_name, revision, Path(config_path).parent.name)

    def fetch_file(self, name: str) -> Path | None:
        if self.commit is None:
            return file if (file := Path(self.name) / name).is_file() else None
        if (cached := try_to_load_from_cache(self.name, name, revision=self.commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError:
            return None

    def read_settings(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or {} if the file is missing."""
        with translate_load_errors(self.name, self.revision):
            return dict(json.loads(file.read_bytes())) if (file := self.fetch_file(name)) else {}

    @cached_property
    def peft_adapter(self) -> PeftAdapter | None:
        """Return the PEFT adapter's settings, if this source holds an adapter and no model of its own."""
        if not (settings := self.read_settings(_ADAPTER_CONFIG)):
            return None
        if (weights := self.fetch_file("adapter_model.safetensors")) is None:
            raise InputError(
                f"The adapter {self.name} has no safetensors weights, and tlloc never unpickles. {_MANUAL_LOAD_HINT}"
            )
        if self.fetch_file(_CONFIG) and (
            self.fetch_file("model.safetensors") or self.fetch_file("model.safetensors.index.json")
        ):
            raise InputError(
                f"{self.name} holds both a model and an adapter, which may be merged into it. {_MANUAL_LOAD_HINT}"
            )
        if not (base := settings.get("base_model_name_or_path")) or base == self.name:
            raise InputError(f"The adapter {self.name} does not name its base model. {_MANUAL_LOAD_HINT}")
        return PeftAdapter(weights.parent, ModelSource.resolve(base, settings.get("revision")))


def model_revision(name: PathLike, revision: str | None = None) -> str:
    """Return the hub commit that `load_model` would load, without loading it.

    For a directory or an adapter, return a digest of its files.
    """
    source = ModelSource.resolve(name, revision)
    digest = hashlib.sha256()
    if source.peft_adapter:
        digest.update(
            f"{source.commit} "
            f"{model_revision(source.peft_adapter.base.name, source.peft_adapter.base.revision)}".encode()
        )
    elif source.commit:
        return source.commit
    files = () if source.commit else Path(source.name).iterdir()
    for file in sorted(file for file in files if file.suffix in _MODEL_FILE_SUFFIXES and file.is_file()):
        with file.open("rb") as contents:
            digest.update(file.name.encode() + hashlib.file_digest(contents, "sha256").digest())
    return digest.hexdigest()[:40]


def get_loading_version(name: PathLike, revision: str | None) -> int:
    """Return 1 if the model's settings show that every release has run it the same way, and otherwise 2."""
    source = ModelSource.resolve(name, revision)
    config = source.read_settings(_CONFIG)
    tokenizer = source.read_settings("tokenizer_config.json")
    is_unchanged = (
        revision is None
        and config.get("model_type") in _VERSION_1_MODEL_TYPES
        and not config.get("text_config", config).get("use_bidirectional_attention")
        and str(tokenizer.get("tokenizer_class", "GPT")).startswith(
            ("GPT", "PreTrained", "Tokenizers", "Qwen", "Gemma")
        )
    )
    return 1 if is_unchanged else 2


def is_known_gated(name: PathLike, revision: str | None) -> bool:
    """Whether the configuration names a family with gated MLPs. False may also mean a family that is not listed."""
    source = ModelSource.resolve(name, revision)
    config = (source.peft_adapter.base if source.peft_adapter else source).read_settings(_CONFIG)
    return str(config.get("model_type")).startswith(_GATED_MODEL_TYPES)


@contextmanager
def translate_load_errors(source: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, transformers, safetensors and PEFT have no error class in common
        raise InputError(f"Cannot load the model {source!r}. {_format_load_error(error, source, revision)}") from error


def _format_load_error(error: BaseException, source: str, revision: str | None) -> str:
    """Return the cause of `error` and a remedy. transformers wraps the hub's errors, so follow `__cause__`."""
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)

    def is_caused_by(*error_types: type[BaseException]) -> bool:
        return any(isinstance(link, error_types) for link in chain)

    nearest_names = find_nearest_names(source, list(dict.fromkeys([*get_hub_aliases().values(), *get_hub_aliases()])))
    suggestion = (
        f" Did you mean {' or '.join(map(repr, nearest_names))}?"
        if nearest_names and source not in nearest_names
        else ""
    )
    if is_caused_by(hub_errors.GatedRepoError):
        return f"It is gated: accept its terms at https://huggingface.co/{source}, then run `hf auth login`."
    if is_caused_by(hub_errors.RevisionNotFoundError):
        return f"It has no revision {revision!r}. See its page on the hub for the branches and tags."
    if is_caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return (
            f"No such model or directory was found. Check the name; if it is private, run `hf auth login`.{suggestion}"
        )
    if is_caused_by(hub_errors.EntryNotFoundError) and not is_caused_by(hub_errors.LocalEntryNotFoundError):
        return f"It has no {_CONFIG}, and so is not a model in transformers' format; it may be in GGUF. Use another."
    if is_caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):
        return (
            "It is not in the cache, and the hub cannot be reached or did not serve it. Check the name, "
            f"the connection and HF_HUB_OFFLINE, or give a local directory.{suggestion}"
        )
    message = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        return f"It needs code from its repository, which tlloc never runs. {_MANUAL_LOAD_HINT}"
    if is_caused_by(OSError) and "safetensors" in str(error):
        return f"It has no safetensors weights, and tlloc never unpickles. {_MANUAL_LOAD_HINT}"
    if is_caused_by(ImportError):
        return f"It needs a package that is not installed, as quantized models do: {message} Install that package."
    return f"{message} Check that its files are complete and that it is a language model."


def _is_cached(name: str, revision: str | None) -> bool:
    """Whether `name` is in the hub cache. It is then no alias, which avoids the slow TransformerLens import."""
    try:
        return isinstance(try_to_load_from_cache(name, _CONFIG, revision=revision), str)
    except ValueError:
        return False


@cache
def get_hub_aliases() -> dict[str, str]:
    return {alias.lower(): name for name, aliases in MODEL_ALIASES.items() for alias in aliases}
