"""Times `localize` in other architectures, beside a Llama that does as many operations. Their weights are random."""

import tempfile
from functools import partial

import random_models
import transformers as hf
from cases.inputs import make_pairs
from timing import time_interleaved

import tlloc

SHAPE = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}
GATED = SHAPE | {"intermediate_size": 2736, "num_key_value_heads": 16}  # as many weights as a plain MLP of 4,096
FAMILIES = {
    "OLMo 2": hf.Olmo2Config(**GATED),
    "OLMo 3": hf.Olmo3Config(**GATED),
    "SmolLM3": hf.SmolLM3Config(**GATED),
    "Granite": hf.GraniteConfig(**GATED),
    "Qwen3-MoE": hf.Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=1368, **GATED),
    "Falcon": hf.FalconConfig(multi_query=False, **SHAPE),
    "OPT": hf.OPTConfig(ffn_dim=4096, word_embed_proj_dim=1024, **SHAPE),
    "GPT-J": hf.GPTJConfig(rotary_dim=16, **SHAPE),
}


def main(pairs: int = 200):
    tokenizer = random_models.train_small_tokenizer(texts := make_pairs("short", pairs, None))

    def make_localize_call(config, directory):
        return partial(
            tlloc.localize,
            tlloc.load_model(random_models.save_random_model(config, directory, tokenizer), device="cpu"),
            texts,
        )

    print("| Family | Seconds | Times Llama's |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        llama = make_localize_call(hf.LlamaConfig(**GATED), f"{directory}/Llama")
        for name, config in FAMILIES.items():
            llama_seconds, seconds = time_interleaved(llama, make_localize_call(config, f"{directory}/{name}"))
            print(f"| {name} | {seconds:.2f} | {seconds / llama_seconds:.2f} |", flush=True)
