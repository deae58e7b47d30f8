"""Functions that load, adapt and score plain Hugging Face models."""

import peft
import torch
import transformers as hf

LORA_TARGETS = {
    "gpt2": ["c_attn"],
    "pythia": ["query_key_value"],
    "llama": ["q_proj", "down_proj", "lm_head"],
    "phi3": "all-linear",
}


def load_hf_model(directory):
    return hf.AutoModelForCausalLM.from_pretrained(directory), hf.AutoTokenizer.from_pretrained(directory)


def add_lora_adapter(model, family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=4, target_modules=LORA_TARGETS[family], init_lora_weights=False, fan_in_fan_out=family == "gpt2"
        )
        return peft.get_peft_model(model, config).eval()


@torch.no_grad()
def compute_hf_scores(model, tokenizer, texts):
    rows = [torch.tensor([[0, *tokenizer(text, add_special_tokens=False).input_ids]]) for text in texts]
    return [model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum().item() for ids in rows]
