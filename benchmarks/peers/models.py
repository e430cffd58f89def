"""The two models, each as a folder that all the servers can read."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from transom.hub import fetch_model
from transom_cli.bench.conversations import WORDS
from transom_cli.checkpoint.config import model_config
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.tensors import seeded_tensors
from transom_cli.main import DEFAULT_MODEL


def write_smollm2(folder: Path) -> None:
    shutil.copytree(fetch_model(DEFAULT_MODEL, weights=True), folder)


def write_hybrid(folder: Path) -> None:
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
