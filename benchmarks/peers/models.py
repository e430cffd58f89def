"""The models, each as a folder that the servers can read."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from transom.hub import fetch_model
from transom.paths import cache_folder
from transom_cli.bench.conversations import WORDS
from transom_cli.checkpoint.config import model_config
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.tensors import seeded_tensors
from transom_cli.main import DEFAULT_MODEL


def folder_of(model: str) -> Path:
    writers = {"smollm2": _write_smollm2, "smollm2-w8a8": _write_smollm2_w8a8, "hybrid": _write_hybrid}
    if not (folder := cache_folder("benchmarks") / model).exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            writers[model](written := Path(scratch, model))
            written.replace(folder)
    return folder


def _write_smollm2(folder: Path) -> None:
    shutil.copytree(fetch_model(DEFAULT_MODEL, weights=True), folder)


def _write_smollm2_w8a8(folder: Path) -> None:
    """In the compressed-tensors format, since vLLM cannot quantise dense layers to int8 as it loads them."""
    shutil.copytree(folder_of("smollm2"), folder)
    tensors = load_file(folder_of("smollm2") / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name in [name for name in tensors if name.endswith(("_proj.weight", "lm_head.weight"))]:
        tensors[f"{name}_scale"] = scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear", "re:.*lm_head"],
        "weights": {**int8, "strategy": "channel", "dynamic": False},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
    }
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": group},
    }
    config = json.loads((folder / "config.json").read_text())
    config |= {"tie_word_embeddings": False, "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))


def _write_hybrid(folder: Path) -> None:
    """A seeded MiMo-V2-Flash of 110M parameters with the real layers, heads' sizes and window, and no MTP.

    It has SmolLM2's tokenizer and says only whole words, so its answers read back as the same tokens.
    """
    source = fetch_model(DEFAULT_MODEL, weights=False)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    config = model_config(CheckpointSettings(layout="flash", size="100m", weights="bfloat16"))
    config |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id("<|im_end|>")}
    tensors = {name: tensor for name, tensor in seeded_tensors(config, 0).items() if ".mtp." not in name}
    head, words = tensors["lm_head.weight"].zero_(), tokenizer.encode(" " + " ".join(WORDS)).ids
    noise = torch.randn(len(words), head.shape[1], generator=torch.Generator().manual_seed(0))
    head[words] = noise.to(head.dtype) / head.shape[1] ** 0.5
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # llama.cpp sees 128 keys, and transformers would take this key to mean 129.
    del config["sliding_window_size"]
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
