"""MiMo-V2.5's two audio stages: mel frames become codes, and groups of codes become rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transom.models.towers.attention import Band, Rotation, attend
from transom.models.towers.reader import Layer, Reader
from transom.models.towers.settings import TowerSettings

FRAMES_PER_CODE = 4  # a strided convolution, then pooling


class _Block(NamedTuple):
    attention_norm: Layer
    qkv: Sequence[Layer]
    out: Layer
    mlp_norm: Layer
    mlp: Layer

    def heads(self, x: Tensor, size: int, rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.attention_norm(x)
        q, k, v = (linear(normed).unflatten(1, (-1, size)) for linear in self.qkv)
        return rotate(q), rotate(k), v

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.out(mixed)
        return x + self.mlp(self.mlp_norm(x))


class AudioTokenizer:
    """The encoder half of audio_tokenizer/. Segments are independent, and none is padded to match another."""

    def __init__(self, config: Mapping[str, Any], settings: TowerSettings, read: Reader) -> None:
        size, eps, layers = config["d_model"], 1e-5, range(config["encoder_layers"])
        self._head_size: int = size // config["encoder_attention_heads"]
        self._theta, self._skip_after = config["rope_theta"], config.get("encoder_skip_layer_id")
        masked = settings.audio_mask == "causal"
        self._causal, self._dtype = masked and config["encoder_causal"], read.dtype
        before, after = config["encoder_attn_window_size"]
        self._window: tuple[int, int] = (before, 0 if self._causal else after)
        period = config["swa_per_block"] if config.get("hybrid_attention") else len(layers) + 1
        self._windowed = [masked and before >= 0 and (layer + 1) % period > 0 for layer in layers]

        def convolution(name: str, inputs: int, stride: int) -> Layer:
            """Over [frames, inputs], as a product: cuDNN would build a plan for each new length."""
            linear = read.linear(name, size, inputs, 3)
            return lambda x: linear(F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1))

        def block(name: str) -> _Block:
            return _Block(
                read.layer_norm(f"{name}.self_attn_layer_norm", size, eps),
                [
                    read.linear(f"{name}.self_attn.{part}_proj", size, size, bias=part != "k")
                    for part in "qkv"
                ],
                read.linear(f"{name}.self_attn.out_proj", size, size),
                read.layer_norm(f"{name}.final_layer_norm", size, eps),
                read.mlp(name, size, config["encoder_ffn_dim"], F.gelu),
            )

        self._widen = convolution("encoder.conv1", config["n_mels"], stride=1)
        self._halve = convolution("encoder.conv2", size, stride=2)
        self._blocks = [block(f"encoder.layers.{layer}") for layer in layers]
        self._norm = read.layer_norm("encoder.layer_norm", size, eps)
        self._pool = read.linear("encoder.down_sample_layer.0", size, size, 2, bias=False)
        self._pool_norm = read.layer_norm("encoder.down_sample_norm", size, eps)
        self._codebooks = [
            read.tensor(f"encoder.quantizer.vq.layers.{stage}._codebook.embed", words, size).float()
            for stage, words in enumerate(config["codebook_size"])
        ]

    def features(self, mels: Sequence[Tensor]) -> Tensor:
        """[codes, size] for all segments in turn, each given as [bands, frames]."""
        stems = [F.gelu(self._halve(F.gelu(self._widen(mel.T.to(self._dtype))))) for mel in mels]
        lengths, x = [len(stem) for stem in stems], torch.cat(stems)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(x.device)
        rotate = Rotation(positions[:, None], self._head_size, self._theta)
        band = Band(lengths, *self._window, x.device) if any(self._windowed) else None
        skipped = torch.zeros_like(x)
        for number, (block, windowed) in enumerate(zip(self._blocks, self._windowed, strict=True), start=1):
            q, k, v = block.heads(x, self._head_size, rotate)
            x = block.finish(
                x, band(q, k, v) if band and windowed else attend(q, k, v, lengths, causal=self._causal)
            )
            if number == self._skip_after:
                skipped = x
        even = [F.pad(part, (0, 0, 0, len(part) % 2)) for part in self._norm(x + skipped).split(lengths)]
        pairs = torch.cat(even).unflatten(0, (-1, 2)).transpose(1, 2).flatten(1)
        return self._pool_norm(F.gelu(self._pool(pairs)))

    def __call__(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """[codes, stages] for each segment. Each stage quantises what the last one left over."""
        rest, codes = self.features(mels).float(), []
        for words in self._codebooks:
            codes.append(torch.addmm(words.square().sum(dim=1), rest, words.T, alpha=-2).argmin(dim=1))
            rest = rest - words[codes[-1]]
        return list(torch.stack(codes, dim=1).split([-(-mel.shape[1] // FRAMES_PER_CODE) for mel in mels]))


class AudioTower:
    def __init__(self, config: Mapping[str, Any], hidden: int, read: Reader) -> None:
        size, eps, stem = config["input_local_dim"], 1e-6, "audio_encoder.input_local_transformer"
        self._group: int = config["group_size"]
        self._head_size: int = size // config["input_local_attn_heads"]
        self._theta = config["rope_theta"]

        def block(name: str) -> _Block:
            return _Block(
                read.rms_norm(f"{name}.input_layernorm", size, eps),
                [read.linear(f"{name}.self_attn.{part}_proj", size, size) for part in "qkv"],
                read.linear(f"{name}.self_attn.o_proj", size, size, bias=False),
                read.rms_norm(f"{name}.post_attention_layernorm", size, eps),
                read.gated_mlp(f"{name}.mlp", size, config["input_local_intermediate_size"], bias=False),
            )

        words = str(config["speech_vocab_size"]).split("-")  # one size for all stages, or one for each
        self._tables = [
            read.tensor(f"speech_embeddings.{stage}.weight", int(words[stage % len(words)]), size)
            for stage in range(config["audio_channels"])
        ]
        self._blocks = [block(f"{stem}.layers.{layer}") for layer in range(config["input_local_layers"])]
        self._norm = read.rms_norm(f"{stem}.norm", size, eps)
        joined = size * self._group
        self._up = read.linear("audio_encoder.projection.mlp.0", 4 * joined, joined, bias=False)
        self._down = read.linear("audio_encoder.projection.mlp.2", hidden, 4 * joined, bias=False)

    def __call__(self, segments: Sequence[Tensor]) -> Tensor:
        """The rows of all segments in turn. A short last group repeats its last codes."""
        codes = torch.cat(
            [part for own in segments for part in (own, own[-1].expand(-len(own) % self._group, -1))]
        )
        x = torch.stack([table[codes[:, stage]] for stage, table in enumerate(self._tables)]).sum(dim=0)
        positions = torch.arange(len(x), device=x.device) % self._group
        rotate = Rotation(positions[:, None], self._head_size, self._theta)
        lengths = [self._group] * (len(x) // self._group)
        for block in self._blocks:
            x = block.finish(x, attend(*block.heads(x, self._head_size, rotate), lengths))
        wide = self._up(self._norm(x).view(len(lengths), -1))
        return self._down(F.gelu(wide.float()).to(wide.dtype))
