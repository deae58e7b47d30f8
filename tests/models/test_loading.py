"""Model loading and model identity."""

import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import tiny
import torch
from conftest import HAS_HOOKED
from loopback import serve_on_loopback
from numpy.testing import assert_allclose
from reference_model import ReferenceModel
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, MixtralConfig, OPTConfig

import tlloc
from tlloc.models import loading, wrapping


@pytest.fixture
def model_copy(get_model_directory, tmp_path):
    return shutil.copytree(get_model_directory("gpt2"), tmp_path / "llama-in-name-only")


def test_load_model_returns_a_transformer_lens_model(model, hooked):
    assert type(model).__name__ == ("HookedTransformer" if hooked else "TransformerBridge")
    assert type(model).__module__.startswith("transformer_lens.")
    assert not model.training


def test_units_apply_to_a_copy_of_the_weights(load, model_copy, pairs, hooked):
    units = tlloc.localize(load("gpt2"), pairs).top(n=3)
    for dtype in ("float32", "bfloat16"):
        assert tlloc.ablate(tlloc.load_model(model_copy, dtype=dtype, hooked=hooked), pairs, units).units == units


def test_units_apply_after_an_in_memory_weight_change(fresh, pairs):
    units = tlloc.localize(fresh, pairs).top(n=3)
    fresh.blocks[0].mlp.W_out.data.mul_(2)
    assert tlloc.ablate(fresh, pairs, units).model.fingerprint != units.model.fingerprint


def test_units_refuse_another_model(model, get_model_directory, load, pairs):
    units = tlloc.localize(model, pairs).top(n=3)
    for other in (load("llama"), tlloc.load_model(get_model_directory("gpt2", seed=1))):
        with pytest.raises(tlloc.InputError, match="belong to"):
            tlloc.ablate(other, pairs, units)
        with pytest.raises(tlloc.InputError, match="belong to"):
            units & tlloc.localize(other, pairs).top(n=3)
        assert len(tlloc.ablate(other, pairs, units.names).units) == 3


def test_units_refuse_new_weights_in_the_same_directory(model_copy, get_model_directory, pairs):
    units = tlloc.localize(tlloc.load_model(model_copy), pairs).top(n=3)
    (model_copy / "model.safetensors").unlink()
    shutil.copy(get_model_directory("gpt2", seed=1) / "model.safetensors", model_copy)
    with pytest.raises(tlloc.InputError, match="other weights"):
        tlloc.ablate(tlloc.load_model(model_copy), pairs, units)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_processed_weights_are_recorded_and_not_mixed(get_model_directory, load, family, pairs, hooked):
    processed = tlloc.load_model(get_model_directory(family), hooked=hooked)
    if hooked:
        processed.process_weights_(center_writing_weights=family == "gpt2")
    else:
        processed.enable_compatibility_mode(disable_warnings=True)
    processed_ranking, raw_ranking = (tlloc.localize(model, pairs) for model in (processed, load(family, hooked)))
    assert (processed_ranking.model.processed, raw_ranking.model.processed) == (True, False)
    assert_allclose(tlloc.score(processed, pairs).good, tlloc.score(load(family), pairs).good, rtol=1e-4)
    _, cache = processed.run_with_cache(pairs.good[0], prepend_bos=True)
    expected = cache["blocks.2.hook_resid_post"][0, -1].cpu()
    assert_allclose(tlloc.capture(processed, pairs).good[0, 2], expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(tlloc.InputError, match="processed and raw"):
        tlloc.ablate(processed, pairs, raw_ranking.top(n=3))
    with pytest.raises(tlloc.InputError, match="processed and raw"):
        tlloc.overlap({"ours": processed_ranking.top(n=3), "raw": raw_ranking.top(n=3)})


@pytest.mark.hooked
def test_centring_alone_counts_as_processing(get_model_directory, pairs):
    model = tlloc.load_model(get_model_directory("gpt2"), hooked=True)
    model.process_weights_(fold_ln=False)
    assert tlloc.score(model, pairs).model.processed


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_manually_booted_bridge_equals_hugging_face(get_model_directory, get_reference_model, family, pairs):
    booted = TransformerBridge.boot_transformers(str(get_model_directory(family)))
    for paper in (False, True):
        scores = tlloc.score(booted, pairs, protocol=tlloc.PAPER if paper else tlloc.DEFAULT)
        assert_allclose(scores.good, get_reference_model(family).compute_scores(pairs.good, paper), rtol=1e-5)


def test_device_map(get_model_directory, load, pairs):
    mapped = tlloc.load_model(get_model_directory("llama"), device_map={"": "cpu"})
    assert_allclose(tlloc.score(mapped, pairs).good, tlloc.score(load("llama"), pairs).good, rtol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_several_gpus(get_model_directory, load, pairs, hooked):
    sharded = tlloc.load_model(get_model_directory("llama"), n_devices=2, hooked=hooked)
    actual, expected = (
        tlloc.ablate(m, pairs, "L0.N1 L2.H1", fill="mean", reference=pairs) for m in (sharded, load("llama"))
    )
    assert_allclose(actual.ablated.good, expected.ablated.good, rtol=1e-4)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_default_device(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
    assert loading._resolve_device(None).type == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "flaot32"}, "Did you mean 'float32'"),
        ({"device": "abacus"}, "not available"),
        ({"device": "meta"}, "not available"),
        ({"device": "cuda:99"}, "not available"),
        ({"n_devices": 99}, "n_devices"),
        ({"device": "cpu", "n_devices": 2}, "only one of"),
        ({"revision": "main"}, "no revisions"),
    ],
)
def test_invalid_options_are_refused(get_model_directory, options, message):
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.load_model(get_model_directory("gpt2"), **options)


@pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")
def test_missing_extra_is_named(get_model_directory):
    with pytest.raises(tlloc.InputError, match="extra `hooked`"):
        tlloc.load_model(get_model_directory("gpt2"), hooked=True)


@pytest.mark.hooked
def test_inaccurate_hooked_transformer_is_refused(get_model_directory):
    with pytest.raises(tlloc.InputError, match="cannot be loaded as a HookedTransformer"):
        tlloc.load_model(get_model_directory("phi3_longrope"), hooked=True)


def convert_to_pickle(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def remove_block_weights(directory):
    weights = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items() if ".h.1." not in k}
    save_file(weights, directory / "model.safetensors")


def update_config(directory, **settings):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | settings))


def add_remote_code(directory):
    (directory / "code.py").write_text("raise SystemExit('remote code ran')")
    update_config(directory, model_type="novel", auto_map={"AutoConfig": "code.Config"})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (convert_to_pickle, "never unpickles"),
        (remove_block_weights, "lacks 12 of its weights"),
        (add_remote_code, "never runs"),
        (lambda directory: update_config(directory, is_encoder_decoder=True), "not a left-to-right or a masked"),
        (lambda directory: (directory / "config.json").unlink(), "no .*config.json"),
        (lambda directory: [file.unlink() for file in directory.glob("tokenizer*")], "tokenizer"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut short"), "files are complete"),
    ],
)
def test_invalid_model_directories_are_refused(model_copy, corrupt, message):
    corrupt(model_copy)
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.load_model(model_copy)


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        responses = {"gated": (403, "GatedRepo"), "nowhere": (404, "RevisionNotFound"), "down": (403, "")}
        status, code = next(
            (response for key, response in responses.items() if key in self.path), (404, "RepoNotFound")
        )
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_hub_errors_are_translated(tmp_path):
    script = """
import huggingface_hub.constants, tlloc
for spec in ["a/gated", "gtp2-small", "a/b@nowhere", "a/down", "a b", "a/offline"]:
    name, revision = (spec.split("@") + [None])[:2]
    huggingface_hub.constants.HF_HUB_OFFLINE = "offline" in name
    try:
        tlloc.load_model(name, revision=revision)
    except tlloc.InputError as error:
        print(error)
"""
    with serve_on_loopback(RefusingHub) as address:
        environment = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        stdout = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    expected = ["gated: accept", "Did you mean 'gpt2-small'", "no revision", "did not serve", "No such", "be reached"]
    for line, phrase in zip(stdout.splitlines(), expected, strict=True):
        assert phrase in line


def test_unlisted_architectures_run_and_refuse_missing_sites(tmp_path, pairs):
    sizes = {"vocab_size": tiny.VOCABULARY_SIZE, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    opt = tlloc.load_model(tiny.save_model("opt", tmp_path / "opt", config=OPTConfig(ffn_dim=48, **sizes)))
    assert tlloc.localize(opt, pairs, "neuron").values.shape == (2, 48)
    config = MixtralConfig(intermediate_size=48, num_key_value_heads=2, **sizes)
    experts = tlloc.load_model(tiny.save_model("mixtral", tmp_path / "mixtral", config=config))
    assert_allclose(
        tlloc.score(experts, pairs[:4]).good,
        ReferenceModel(tmp_path / "mixtral").compute_scores(pairs.good[:4]),
        rtol=1e-5,
    )
    with pytest.raises(tlloc.InputError, match="does not expose its MLP neurons"):
        tlloc.ablate(experts, pairs, "L0.N0")


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "pythia", "bert"])
def test_prepared_tokenizer_equals_transformer_lens_default(get_model_directory, load, family, monkeypatch):
    actual = load(family)
    monkeypatch.setattr("tlloc.models.loading.prepare_tokenizer", lambda tokenizer: None)
    expected = tlloc.load_model(get_model_directory(family))
    assert actual.tokenizer("The keys") == expected.tokenizer("The keys")
    assert actual.to_tokens("The keys").tolist() == expected.to_tokens("The keys").tolist()


def test_tokenizer_with_a_post_processor_is_not_modified(get_model_directory):
    tokenizer = AutoTokenizer.from_pretrained(get_model_directory("bert"), bos_token="<s>")
    wrapping.prepare_tokenizer(tokenizer)
    assert tokenizer("The keys").input_ids[-1] == tokenizer.sep_token_id
