"""Tiny random models of each family, saved as Hugging Face model directories."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import tlloc

VOCABULARY_SIZE = 420
CONTEXT_LENGTH = 160
WINDOW = 12  # shorter than some test sentences

COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
DENSE = COMMON | {"intermediate_size": 48, "max_position_embeddings": CONTEXT_LENGTH}
GROUPED = DENSE | {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 16}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA_SCALES = {"query_pre_attn_scalar": 24, "final_logit_softcapping": 2.0}
GEMMA3 = GEMMA | _WINDOWED | _GEMMA_SCALES  # the multimodal model ignores the soft cap
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.0],
    "long_factor": [3.0, 5.0],
}

CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(n_positions=CONTEXT_LENGTH, **COMMON),
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "mistral": lambda: hf.MistralConfig(sliding_window=WINDOW, **GROUPED),
    "phi3": lambda: hf.Phi3Config(**GROUPED),
    "phi3_longrope": lambda: hf.Phi3Config(
        rope_parameters=dict(_LONGROPE), original_max_position_embeddings=WINDOW, **GROUPED
    ),
    "gemma": lambda: hf.GemmaConfig(**GEMMA),
    "gemma2": lambda: hf.Gemma2Config(attn_logit_softcapping=3.0, sliding_window=WINDOW, **_GEMMA_SCALES, **GEMMA),
    "gemma3": lambda: hf.Gemma3TextConfig(**GEMMA3),
    "gemma3_multimodal": lambda: hf.Gemma3Config(
        text_config=GEMMA3, vision_config=_VISION | {"image_size": 16, "patch_size": 8}, mm_tokens_per_image=4
    ),
    "pythia": lambda: hf.GPTNeoXConfig(**DENSE),
    "qwen2": lambda: hf.Qwen2Config(**GROUPED),
    "qwen3": lambda: hf.Qwen3Config(head_dim=16, **GROUPED),
    "bloom": lambda: hf.BloomConfig(**{key.replace("hidden_size", "n_embed"): v for key, v in COMMON.items()}),
}
# Full attention has wider heads. The last two layers reuse earlier keys and values, and have wider MLPs.
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "pad_token_id": 1,  # the multimodal model needs one
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 2.0,
}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}

# Families outside CHECKED_FAMILIES, whose fast paths are validated at run time.
UNLISTED = {
    "olmo2": lambda: hf.Olmo2Config(**GROUPED),
    "olmo3": lambda: hf.Olmo3Config(**_WINDOWED, **GROUPED),
    "smollm3": lambda: hf.SmolLM3Config(no_rope_layer_interval=2, **GROUPED),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(num_experts_per_tok=2, **_EXPERTS, **GROUPED),
    "granite": lambda: hf.GraniteConfig(
        embedding_multiplier=2.5, logits_scaling=3.0, residual_multiplier=0.22, attention_multiplier=0.2, **GROUPED
    ),
    "falcon": lambda: hf.FalconConfig(**COMMON),
    "opt": lambda: hf.OPTConfig(ffn_dim=48, word_embed_proj_dim=32, max_position_embeddings=CONTEXT_LENGTH, **COMMON),
    "gptj": lambda: hf.GPTJConfig(rotary_dim=4, n_positions=CONTEXT_LENGTH, **COMMON),
    "mamba": lambda: hf.MambaConfig(**COMMON),
    "lfm2": lambda: hf.Lfm2Config(layer_types=["conv", "full_attention", "conv"], **GROUPED),
    "gemma4": lambda: hf.Gemma4TextConfig(**GEMMA4),
    "gemma4_multimodal": lambda: hf.Gemma4Config(text_config=GEMMA4, vision_config=_GEMMA4_VISION),
    "gemma4_moe": lambda: hf.Gemma4TextConfig(
        enable_moe_block=True,
        top_k_experts=2,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        **_EXPERTS,
        **GEMMA4 | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0},
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        layer_types=["linear_attention", "full_attention"] * 2,
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        **GROUPED | {"num_hidden_layers": 4},
    ),
    "cohere": lambda: hf.CohereConfig(logit_scale=0.4, use_qk_norm=True, **GROUPED),
    "cohere2": lambda: hf.Cohere2Config(logit_scale=0.4, **_WINDOWED, **GROUPED),
    "exaone4": lambda: hf.Exaone4Config(**_WINDOWED, **GROUPED),
    "glm4": lambda: hf.Glm4Config(head_dim=16, **GROUPED),
}
_ENCODER = DENSE | {"pad_token_id": 3, "max_position_embeddings": CONTEXT_LENGTH + 4}
MASKED = {
    "bert": lambda: hf.BertConfig(**_ENCODER),
    "roberta": lambda: hf.RobertaConfig(**_ENCODER),
    "xlm_roberta": lambda: hf.XLMRobertaConfig(**_ENCODER),
}
_ADDS_BOS = ("llama", "mistral", "gemma")


def save_model(family, directory, seed=0, config=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model_class = hf.AutoModelForMaskedLM if family in MASKED else hf.AutoModelForCausalLM
        model = model_class.from_config(config or (CONFIGS | UNLISTED | MASKED)[family]())
        with torch.no_grad():
            for weight in model.parameters():
                if weight.ndim == 1:  # biases and gains start at 0 or 1, which would hide their loss
                    weight += 0.1 * torch.randn_like(weight)
            for name, buffer in model.named_buffers():
                if name.endswith("layer_scalar"):  # Gemma 4's factor on a block's output, which starts at 1
                    buffer.uniform_(0.5, 0.9)
    model.save_pretrained(directory)
    _train_tokenizer(family).save_pretrained(directory)
    return directory


def _train_tokenizer(family):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 1,
        special_tokens=["<s>", "</s>", *(["<mask>", "<pad>"] if family in MASKED else [])],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(tlloc.load_benchmark("sample")["subject_verb_simple"].good, trainer)
    if family.startswith(_ADDS_BOS):
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    if family in MASKED:
        special_tokens = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special_tokens)
        token_roles = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>", "pad_token": "<pad>"}
        return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **token_roles)
    bos = {} if family.startswith("qwen") else {"bos_token": "<s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **bos)
