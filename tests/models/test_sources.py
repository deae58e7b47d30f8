"""Loading from a mock hub and from quantized checkpoints."""

import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from hf_models import add_lora_adapter, compute_hf_scores, load_hf_model
from loopback import serve_on_loopback

import tlloc
from tlloc import InputError


def test_revisions_adapters_and_refusals_from_a_mock_hub(get_model_directory, tmp_path):
    """The mock hub serves a model whose main branch has another tokenizer, a pickled model and an adapter."""
    model = get_model_directory("llama")
    pickled = tmp_path / "pickled"
    adapter = tmp_path / "adapter"
    shutil.copytree(model, pickled)
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    adapted = add_lora_adapter(load_hf_model(model)[0], "llama")
    adapted.peft_config["default"].base_model_name_or_path, adapted.peft_config["default"].revision = "a/model", "old"
    adapted.save_pretrained(adapter, save_embedding_layers=False)
    directories = {"model": model, "pickled": pickled, "adapter": adapter, "gguf": tmp_path}
    requested_paths = []
    commit = "c" * 40

    class MockHub(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            _, owner, name, *rest = self.path.split("/")
            file = directories[name] / "/".join(rest[2:]) if owner == "a" else tmp_path
            body = file.read_bytes() if file.is_file() else b"[]" if "/tree/" in self.path else b""
            self.send_response(200 if body else 404)
            for key, value in (("X-Repo-Commit", commit), ("ETag", str(hash(body))), ("Content-Length", len(body))):
                self.send_header(key, value)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    script = """
import tlloc
for name, revision in [("a/model", "old"), ("a/adapter", None), ("a/pickled", None), ("a/gguf", None)]:
    try:
        print(tlloc.score(tlloc.load_model(name, revision=revision), tlloc.Pairs(["It is"], ["It be"])).good[0])
    except tlloc.InputError as error:
        print(error)
"""
    with serve_on_loopback(MockHub) as address:
        environment = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home"),
        }
        lines = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | environment, text=True
        ).splitlines()
    tokenizer = load_hf_model(model)[1]
    expected = [compute_hf_scores(m, tokenizer, ["It is"])[0] for m in (load_hf_model(model)[0], adapted)]
    assert list(map(float, lines[:2])) == pytest.approx(expected, rel=1e-4)
    assert "never unpickles" in lines[2]
    assert "no config.json" in lines[3]
    assert [
        path for path in requested_paths if "a/model/resolve/main" in path or "discussions" in path or ".bin" in path
    ] == []


def test_missing_quantization_package_is_named(get_model_directory, tmp_path):
    directory = shutil.copytree(get_model_directory("llama"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_bytes())
    (directory / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    )
    with pytest.raises(InputError, match="needs a package that is not installed"):
        tlloc.load_model(directory)
