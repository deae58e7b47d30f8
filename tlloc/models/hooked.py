"""Converts a Hugging Face model to TransformerLens 3's HookedTransformer."""

import tempfile
import warnings
from importlib.metadata import version
from typing import Any

import torch

from tlloc.core.errors import InputError, format_missing_extra_message
from tlloc.models.identity import Model
from tlloc.models.wrapping import has_equal_predictions


def check_hooked_available(device_map: object) -> None:
    installed_version = version("transformer-lens")
    if int(installed_version.split(".")[0]) >= 4:
        raise InputError(
            format_missing_extra_message(
                f"TransformerLens {installed_version} has no HookedTransformer, so hooked=True", "hooked"
            )
        )
    if device_map is not None:
        raise InputError("A HookedTransformer takes no device_map. Use device or n_devices.")


def convert_to_hooked_transformer(
    weights: Any, tokenizer: Any, name: str, device: torch.device, n_devices: int
) -> Model:
    """Reproduce `from_pretrained_no_processing`, which accepts only TransformerLens' official model names."""
    from transformer_lens import HookedTransformer
    from transformer_lens import loading_from_pretrained as loading

    if type(weights).__name__.endswith("ForMaskedLM"):
        raise _make_unsupported_error(name, "it is a masked language model")
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", DeprecationWarning)
        # TransformerLens infers settings from names: "llama" in a path selects the architecture, and some hub names
        # enable remote code. A temporary directory makes it read the configuration instead.
        weights.config.n_ctx = getattr(weights.config, "max_position_embeddings", None)  # read for GPT-2
        weights.config.save_pretrained(directory)
        is_official = name in loading.OFFICIAL_MODEL_NAMES and not name.startswith(loading.NEED_REMOTE_CODE_MODELS)
        source = name if is_official else directory
        try:
            cfg = loading.get_pretrained_model_config(
                source, hf_cfg=weights.config.to_dict(), device=str(device), n_devices=n_devices, dtype=weights.dtype
            )
            cfg.model_name, cfg.tokenizer_name = name, name
            state_dict = loading.get_pretrained_state_dict(source, cfg, weights, dtype=weights.dtype)
            model = HookedTransformer(cfg, tokenizer, move_to_device=False)
            model.load_state_dict(loading.fill_missing_keys(model, state_dict), strict=False)
        except (NotImplementedError, ValueError, RuntimeError, AttributeError) as error:
            raise _make_unsupported_error(name, str(error).splitlines()[0]) from error
    model.move_model_modules_to_device()
    # HookedTransformer reimplements each architecture, and ignores settings that it does not know.
    if not has_equal_predictions(model, weights):
        raise _make_unsupported_error(name, "its predictions differ from the original's")
    return model


def _make_unsupported_error(name: str, reason: str) -> InputError:
    return InputError(f"{name} cannot be loaded as a HookedTransformer ({reason}). Leave hooked=True out.")
