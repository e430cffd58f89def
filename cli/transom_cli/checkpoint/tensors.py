"""Seeded tensors under Xiaomi's names, quantised in the same pieces as theirs."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from transom.kernels.operands import FP8
from transom_cli.checkpoint.config import BLOCK, Config
from transom_cli.checkpoint.tokenizer import END_OF_TEXT, END_OF_TURN, READABLE_TOKENS

DRAFT_LAYERS = 3


def seeded_tensors(config: Config, seed: int) -> dict[str, Tensor]:
    maker = _Maker(config, seed)
    maker.add_ends()
    for layer in range(config["num_hidden_layers"]):
        maker.add_layer(layer)
    for layer in range(DRAFT_LAYERS):
        maker.add_draft_layer(layer)
    return maker.tensors


def noise(seed: int, name: str, *shape: int) -> Tensor:
    """Seeded by name, so a weight is the same in every layout and precision that has its shape."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))


def _quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values and a scale per block. The last row of blocks may be short."""
    rows, columns = matrix.shape
    blocks = pad(matrix, (0, 0, 0, -rows % BLOCK)).view(-1, BLOCK, columns // BLOCK, BLOCK)
    scales = blocks.abs().amax(dim=(1, 3)) / torch.finfo(FP8).max
    return (blocks / scales[:, None, :, None]).view(-1, columns)[:rows].to(FP8), scales


class _Maker:
    def __init__(self, config: Config, seed: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._config, self._seed = config, seed
        self._size: int = config["hidden_size"]
        self._quantised = "quantization_config" in config

    def add_ends(self) -> None:
        shape = self._config["vocab_size"], self._size
        self.tensors["model.embed_tokens.weight"] = self._noise("embedding", *shape).bfloat16()
        self._add_norms("model", "norm")
        head = torch.zeros(shape)
        head[READABLE_TOKENS] = self._noise("head", len(READABLE_TOKENS), self._size) / self._size**0.5
        head[END_OF_TEXT] = -head[END_OF_TURN]  # whichever way the state leans, a sampled answer ends
        self.tensors["lm_head.weight"] = head.bfloat16()

    def add_layer(self, layer: int) -> None:
        stem, config = f"model.layers.{layer}", self._config
        self._add_norms(stem, "input_layernorm", "post_attention_layernorm")
        self._add_attention(f"{stem}.self_attn", windowed=bool(config["hybrid_layer_pattern"][layer]))
        if not config["moe_layer_freq"][layer]:
            self._add_mlp(f"{stem}.mlp", config["intermediate_size"])
            return
        experts = config["n_routed_experts"]
        router, bias = f"{stem}.mlp.gate.weight", f"{stem}.mlp.gate.e_score_correction_bias"
        self.tensors[router] = self._matrix(router, experts, self._size)
        self.tensors[bias] = 0.02 * self._noise(bias, experts)
        for expert in range(experts):
            self._add_mlp(f"{stem}.mlp.experts.{expert}", config["moe_intermediate_size"])

    def add_draft_layer(self, layer: int) -> None:
        stem = f"model.mtp.layers.{layer}"
        self._add_norms(stem, "enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
        self._add_unquantised(f"{stem}.eh_proj.weight", 2 * self._size)
        self._add_attention(f"{stem}.self_attn", windowed=True)
        self._add_mlp(f"{stem}.mlp", self._config["intermediate_size"])

    def _add_attention(self, stem: str, *, windowed: bool) -> None:
        config = self._config
        heads, key_size, value_size = config["num_attention_heads"], config["head_dim"], config["v_head_dim"]
        kv_heads = config["swa_num_key_value_heads" if windowed else "num_key_value_heads"]
        q = self._matrix(f"{stem}.q_proj", heads * key_size, self._size)
        k = self._matrix(f"{stem}.k_proj", kv_heads * key_size, self._size)
        v = self._matrix(f"{stem}.v_proj", kv_heads * value_size, self._size)
        if config.get("attention_projection_layout") == "fused_qkv":
            # A chunk per full-layer KV head, in window layers too.
            chunks = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in (q, k, v)]
            self._add_projection(f"{stem}.qkv_proj", *torch.cat(chunks, dim=1))
        else:
            self._add_projection(f"{stem}.q_proj", q)
            if windowed or not self._quantised:
                self._add_projection(f"{stem}.k_proj", k)
                self._add_projection(f"{stem}.v_proj", v)
            else:
                self._add_kv_with_shared_scales(stem, k, v)
        self._add_unquantised(f"{stem}.o_proj.weight", heads * value_size)
        if windowed:
            sinks = f"{stem}.attention_sink_bias"
            self.tensors[sinks] = self._noise(sinks, heads).bfloat16()

    def _add_kv_with_shared_scales(self, stem: str, k: Tensor, v: Tensor) -> None:
        """Flash's full layers: a head's K and V are quantised together, and K keeps the scale they share."""
        heads, key_size = self._config["num_key_value_heads"], self._config["head_dim"]
        pieces = [_quantise(torch.cat(pair)) for pair in zip(k.chunk(heads), v.chunk(heads), strict=True)]
        key_blocks = -(-key_size // BLOCK)
        for part, rows, scale_rows in [
            ("k_proj", slice(key_size), slice(key_blocks)),
            ("v_proj", slice(key_size, None), slice(key_blocks, None)),
        ]:
            self._add_fp8(f"{stem}.{part}", [(values[rows], scales[scale_rows]) for values, scales in pieces])

    def _add_mlp(self, stem: str, width: int) -> None:
        widen, narrow = (width, self._size), (self._size, width)
        for part, shape in [("gate_proj", widen), ("up_proj", widen), ("down_proj", narrow)]:
            self._add_projection(f"{stem}.{part}", self._matrix(f"{stem}.{part}", *shape))

    def _add_projection(self, stem: str, *pieces: Tensor) -> None:
        """Its rows come in pieces, each quantised on its own."""
        if self._quantised:
            self._add_fp8(stem, [_quantise(piece) for piece in pieces])
        else:
            self.tensors[f"{stem}.weight"] = torch.cat(pieces).bfloat16()

    def _add_fp8(self, stem: str, pieces: list[tuple[Tensor, Tensor]]) -> None:
        self.tensors[f"{stem}.weight"] = torch.cat([values for values, _ in pieces])
        self.tensors[f"{stem}.weight_scale_inv"] = torch.cat([scales for _, scales in pieces])

    def _add_unquantised(self, name: str, inputs: int) -> None:
        self.tensors[name] = self._matrix(name, self._size, inputs).bfloat16()

    def _add_norms(self, stem: str, *norms: str) -> None:
        for name in (f"{stem}.{norm}.weight" for norm in norms):
            self.tensors[name] = (1 + 0.1 * self._noise(name, self._size)).bfloat16()

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Each half block of rows has its own gain, so that a scale read from the wrong place shows."""
        gains = 0.3 + self._noise(f"{name} gains", outputs).abs()[torch.arange(outputs) // (BLOCK // 2)]
        return self._noise(name, outputs, inputs) * gains[:, None] / math.sqrt(inputs)

    def _noise(self, name: str, *shape: int) -> Tensor:
        return noise(self._seed, name, *shape)
