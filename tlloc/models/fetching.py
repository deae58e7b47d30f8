"""Reads a Hugging Face model and tokenizer from the hub or a directory: safetensors only, no remote code."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tlloc.core.errors import InputError
from tlloc.models.peft_adapters import load_peft_adapter, merge_peft_adapters
from tlloc.models.sources import ModelSource, translate_load_errors


def fetch_tokenizer(source: ModelSource) -> Any:
    if (peft_adapter := source.peft_adapter) and not source.fetch_file("tokenizer_config.json"):
        return fetch_tokenizer(peft_adapter.base)
    with translate_load_errors(source.name, source.revision):
        tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.commit, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # the result when tokenizer files are missing
        raise InputError(f"{source.name} has no tokenizer. Save one there with save_pretrained, or pass tokenizer=.")
    return tokenizer


def fetch_weights(
    source: ModelSource, dtype: torch.dtype, placement: dict[str, Any], untrained_seed: int | None
) -> Any:
    if peft_adapter := source.peft_adapter:
        base = fetch_weights(peft_adapter.base, dtype, placement, untrained_seed)
        with translate_load_errors(source.name, source.revision), torch.random.fork_rng(devices=[]):
            return (
                base
                if untrained_seed is not None
                else merge_peft_adapters(load_peft_adapter(base, peft_adapter.directory))
            )

    # Load by commit. Given "main", transformers would ask the hub to convert pickled weights in a pull request.
    hub_options = {"revision": source.commit, "trust_remote_code": False}
    options = {"attn_implementation": "eager", "dtype": dtype}
    with translate_load_errors(source.name, source.revision):
        config = AutoConfig.from_pretrained(source.name, **hub_options)
        check_predicts_tokens(config, source.name)
        is_masked = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.architectures or ())
        model_class = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
        if untrained_seed is not None:
            return _build_untrained_model(model_class, config, untrained_seed, options, placement)
        weights, loading_info = model_class.from_pretrained(
            source.name, use_safetensors=True, output_loading_info=True, **hub_options, **options, **placement
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{source.name} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}, which would be left "
            "random. Use a checkpoint of the whole language model."
        )
    return weights


def check_predicts_tokens(config: Any, name: str) -> None:
    if config.is_encoder_decoder:
        raise InputError(f"{name} is not a left-to-right or a masked language model. Use one such as gpt2.")


def _build_untrained_model(
    model_class: Any, config: Any, seed: int, options: dict[str, Any], placement: dict[str, Any]
) -> Any:
    device = placement.get("device_map", torch.device("cpu"))
    if not isinstance(device, torch.device):
        raise InputError("An untrained model goes on one device. Leave out n_devices and device_map.")
    # Initialize on the CPU, so that `seed` gives the same weights on every device.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return model_class.from_config(config, trust_remote_code=False, **options).to(device)
