"""A MiMo with three MTP layers, computed plainly over whole sequences, and one trained to draft well.

The layers hang on transformers' model as `model.model.mtp.layers`, where its own forward ignores them.
"""

import json
import random

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy, pad, silu
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

from tests.seeded import small_mimo

DRAFTS = 3
# The trained model's next token is the successor of the byte LAG places back, which only attention can find.
LAG = 100
TRAINED_WINDOW = 129
BYTES = 256
CODE, CONSTANT = 24, slice(48, 64)


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class DraftAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        heads, kv_heads = config.num_attention_heads, 2 * config.num_key_value_heads
        self.q_proj = _linear(config.hidden_size, heads * config.head_dim)
        self.k_proj = _linear(config.hidden_size, kv_heads * config.head_dim)
        self.v_proj = _linear(config.hidden_size, kv_heads * config.v_head_dim)
        self.o_proj = _linear(heads * config.v_head_dim, config.hidden_size)
        self.sinks = nn.Parameter(torch.zeros(heads))

    def forward(self, x, blank_rows):
        config = self.config
        rows = torch.arange(x.shape[1])
        angles = rows[:, None] * _window_frequencies(config)
        written = (rows >= blank_rows)[:, None]
        q = _rotate(_heads(self.q_proj(x), config.head_dim), angles)
        k = _rotate(_heads(self.k_proj(x), config.head_dim), angles) * written
        v = _heads(self.v_proj(x), config.v_head_dim) * config.attention_value_scale * written
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
        distance = rows[:, None] - rows
        unseen = (distance < 0) | (distance >= config.sliding_window)
        scores = (q / config.head_dim**0.5 @ k.mT).masked_fill(unseen, -torch.inf)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2))


def _heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def _window_frequencies(config):
    rope = config.rope_parameters["sliding_attention"]
    pairs = int(config.head_dim * rope["partial_rotary_factor"]) // 2
    return rope["rope_theta"] ** (-torch.arange(pairs) / pairs)


def _rotate(x, angles):
    pairs = angles.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], dim=-1)


class DraftLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        size, width = config.hidden_size, config.intermediate_size
        for name in ["enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm"]:
            self.add_module(name, nn.RMSNorm(size, eps=config.rms_norm_eps))
        self.eh_proj = _linear(2 * size, size)
        self.self_attn = DraftAttention(config)
        self.mlp = nn.Module()
        self.mlp.gate_proj, self.mlp.up_proj = _linear(size, width), _linear(size, width)
        self.mlp.down_proj = _linear(width, size)

    def forward(self, embedded, hidden, blank_rows=0):
        u = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        u = u + self.self_attn(self.input_layernorm(u), blank_rows)
        x = self.pre_mlp_layernorm(u)
        u = u + self.mlp.down_proj(silu(self.mlp.gate_proj(x)) * self.mlp.up_proj(x))
        return self.final_layernorm(u)


def add_draft_layers(model):
    model.model.mtp = nn.Module()
    model.model.mtp.layers = nn.ModuleList(DraftLayer(model.config) for _ in range(DRAFTS))
    return model


def _hidden_states(model, batch, before_norm=False):
    inputs = []
    with model.model.norm.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        normed = model.model(batch, use_cache=False).last_hidden_state
    return inputs[0] if before_norm else normed


def _draft(model, batch, hidden, blank_rows=0):
    """[layer, sequence, row, hidden size]. Every layer reads the main model's state, none another's."""
    embedded = model.model.embed_tokens(pad(batch, (0, DRAFTS)))
    return torch.stack(
        [
            layer(embedded[:, k + 1 :][:, : batch.shape[1]], hidden, blank_rows)
            for k, layer in enumerate(model.model.mtp.layers)
        ]
    )


@torch.inference_mode()
def draft_logits(model, tokens, before_norm=False, blank_rows=0):
    """[k, t] scores token t + k + 2. Tokens past the end are 0; K and V of the first blank_rows are zeros."""
    batch = torch.tensor([list(tokens)])
    return model.lm_head(_draft(model, batch, _hidden_states(model, batch, before_norm), blank_rows))[:, 0]


@torch.inference_mode()
def next_draft_logits(model, tokens, before_norm=False):
    """[3, vocab] at the last row, when the model's greedy token follows and then its own greedy drafts."""
    row = len(tokens) - 1
    tokens = [*tokens, int(model(torch.tensor([list(tokens)]), use_cache=False).logits[0, -1].argmax())]
    for k in range(DRAFTS):
        logits = draft_logits(model, tokens, before_norm)[:, row]
        tokens.append(int(logits[k].argmax()))
    return logits


def step_sizes(model, prompt, output, blank_rows=0):
    """How many tokens each verifying step yields on the way to the greedy output, after its first token."""
    tokens = [*prompt, *output]
    drafts = draft_logits(model, tokens, blank_rows=blank_rows).argmax(dim=-1).tolist()
    row, sizes = len(prompt) - 1, []
    while row + DRAFTS + 1 < len(tokens):
        accepted = next((k for k in range(DRAFTS) if drafts[k][row] != tokens[row + k + 2]), DRAFTS)
        sizes.append(accepted + 1)
        row += accepted + 1
    return sizes


def build_model(seed=0):
    """small_mimo's model of the same seed, with random draft layers."""
    model = add_draft_layers(small_mimo.build_model(seed=seed))
    small_mimo.randomise(model.model.mtp, seed + 1)
    return model


def prompt(length, seed):
    """The trained model needs at least LAG tokens to continue."""
    return random.Random(seed).choices(range(BYTES), k=length)


def continuation(prompt, length):
    """The trained model's greedy output."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append((tokens[-LAG] + 1) % BYTES)
    return tokens[len(prompt) :]


def train(seed=0, steps=80):
    """The main model is constructed and its draft layers learn from it. Fewer steps give worse drafts."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = add_draft_layers(_lagging_model(seed).requires_grad_(False))
        # From a random start, some seeds take many times longer than others to find the lag.
        for layer in model.model.mtp.layers:
            layer.eh_proj.weight.data += torch.eye(*layer.eh_proj.weight.shape)
            _aim_first_head(layer.self_attn, sharpness=8)
        optimiser = torch.optim.Adam(model.model.mtp.parameters(), lr=1e-2, betas=(0.9, 0.95))
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 1e-2 * min(1, 3 * (1 - step / steps))
            batch = torch.randint(BYTES, (2, TRAINED_WINDOW + 63))
            drafted = _draft(model, batch, _hidden_states(model, batch))[:, :, LAG:]
            successors = (batch + 1) % BYTES
            targets = torch.stack([successors[:, k + 2 :][:, : drafted.shape[2]] for k in range(DRAFTS)])
            optimiser.zero_grad()
            cross_entropy(model.lm_head(drafted).flatten(0, 2), targets.flatten()).backward()
            optimiser.step()
    return model.requires_grad_(False).eval()


@torch.no_grad()
def _lagging_model(seed):
    """The state is [a token's code | a code that attention copies | a constant]; the head reads the copy."""
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 300.0}
    config = MiMoV2FlashConfig(
        **small_mimo.SHARED_KEYS | {"num_hidden_layers": 2, "num_attention_heads": 4},
        layer_types=["full_attention", "sliding_attention"],
        mlp_layer_types=["dense", "sparse"],
        sliding_window=TRAINED_WINDOW,
        rope_parameters={"full_attention": rope | {"rope_theta": 50_000.0}, "sliding_attention": rope},
        attn_implementation="eager",
    )
    model = small_mimo.randomise(MiMoV2FlashForCausalLM(config), seed)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.fill_(1)
        elif "o_proj" in name or "down_proj" in name:
            tensor.mul_(0.03)  # the rest of the model is a faint noise
    codes = nn.functional.normalize(torch.randn(config.vocab_size, CODE), dim=-1) * CODE**0.5
    model.model.embed_tokens.weight.zero_()[:, :CODE] = codes
    model.model.embed_tokens.weight[:, CONSTANT] = 1
    model.lm_head.weight.zero_()[:BYTES, CODE : 2 * CODE] = codes[:BYTES].roll(1, dims=0)

    attention = model.model.layers[1].self_attn
    _aim_first_head(attention, sharpness=64)
    attention.v_proj.weight[:CODE] = torch.eye(CODE, config.hidden_size)
    attention.o_proj.weight[CODE : 2 * CODE, :CODE] = torch.eye(CODE)
    return model


@torch.no_grad()
def _aim_first_head(attention, sharpness):
    """Its query and key are the same at every row, and RoPE aligns them only LAG - 1 rows apart."""
    frequencies, size = _window_frequencies(attention.config), attention.config.head_dim
    query = pad(torch.ones_like(frequencies), (0, size - len(frequencies))) * sharpness**0.5
    key = _rotate(query, (LAG - 1) * frequencies)
    for projection, vector in [(attention.q_proj, query), (attention.k_proj, key)]:
        columns = projection.weight[:size].zero_()[:, CONSTANT]
        columns[:] = vector[:, None] / columns.shape[1]


def published_tensors(model):
    """Xiaomi's names: split q, k and v, and one tensor per expert."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        stem, _, last = name.rpartition(".")
        if last == "gate_up_proj":
            for expert, both in enumerate(tensor):
                gate, up = both.chunk(2)
                tensors |= {f"{stem}.{expert}.gate_proj.weight": gate, f"{stem}.{expert}.up_proj.weight": up}
        elif last == "down_proj":
            tensors |= {f"{stem}.{expert}.down_proj.weight": down for expert, down in enumerate(tensor)}
        else:
            tensors[name.replace("sinks", "attention_sink_bias")] = tensor
    return tensors


def published_config(config):
    full, window = config.rope_parameters["full_attention"], config.rope_parameters["sliding_attention"]
    return (
        small_mimo.PUBLISHED_CONFIG
        | {key: getattr(config, key) for key in small_mimo.SHARED_KEYS}
        | {
            "model_type": "mimo_v2_flash",
            "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
            "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
            "sliding_window": config.sliding_window - 1,
            "sliding_window_size": config.sliding_window - 1,
            "swa_num_key_value_heads": 2 * config.num_key_value_heads,
            "rope_theta": full["rope_theta"],
            "swa_rope_theta": window["rope_theta"],
            "partial_rotary_factor": window["partial_rotary_factor"],
            "layernorm_epsilon": config.rms_norm_eps,
        }
    )


def save(model, folder):
    small_mimo.save(model, folder)  # for the tokenizer; its weights and config are replaced
    files = {"model.safetensors": {}, "model_mtp.safetensors": {}}
    for name, tensor in published_tensors(model).items():
        files["model_mtp.safetensors" if ".mtp." in name else "model.safetensors"][name] = tensor.clone()
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps(published_config(model.config)))
    return folder
