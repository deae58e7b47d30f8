"""Saves models with random weights, for timing a shape or an architecture."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def save_random_model(config, directory, tokenizer=None, device="cpu", dtype=torch.float32):
    """Save a model of `config` with random weights in `directory`. `tokenizer` defaults to gpt2's."""
    tokenizer = tokenizer or AutoTokenizer.from_pretrained("gpt2")
    config.vocab_size = len(tokenizer)
    config.pad_token_id = None
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def train_small_tokenizer(pairs):
    """Train a tokenizer that splits `pairs` much as gpt2's does, with a vocabulary too small to affect timings."""
    return AutoTokenizer.from_pretrained("gpt2").train_new_from_iterator(
        pairs.good + pairs.bad, 2000, show_progress=False
    )
