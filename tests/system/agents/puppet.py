"""A small MiMo with a real tokenizer, which says whatever a request's sampling fields spell out.

Its own logits are nearly flat, and each line of the script is one token. Falling biases put those tokens in
order, and a presence penalty drops each once it is said. So the prompt can stay exactly as it came.
"""

import json

from tokenizers import Tokenizer
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

from tests.seeded import agent_mimo, small_mimo
from transom.hub import fetch_model

CONTEXT = 65_536
THOUGHT, ANSWER, END = "Let me ponder that.", "All is done.", "<|im_end|>"
# Whole schemas, so that the prompts have their real size and any change to a tool shows.
TEMPLATE = agent_mimo.TEMPLATE.replace(
    '(tool.function.parameters or {}).properties | list | join(",")', "tool.function | tojson"
)


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>{value}</parameter>\n" for key, value in arguments.items())
    return f"\n<function={name}>\n{parameters}</function>\n"


class Puppet:
    def __init__(self, folder, calls):
        source = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
        self.folder, self._tokenizer = folder, Tokenizer.from_file(str(source / "tokenizer.json"))
        self._tokenizer.add_tokens([*agent_mimo.MARKERS, THOUGHT, ANSWER, *calls])
        self._build().save_pretrained(folder)
        self._tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"chat_template": TEMPLATE, "eos_token": END})
        )

    def fields(self, call, *, thinks):
        """With no call, it gives its answer."""
        lines = ["<think>", THOUGHT, "</think>"] if thinks else []
        lines += ["<tool_call>", call, "</tool_call>", END] if call else [ANSWER, END]
        biases = {self._tokenizer.token_to_id(line): 50 - place / 4 for place, line in enumerate(lines)}
        return {"logit_bias": biases, "presence_penalty": 2, "temperature": 0}

    def _build(self):
        rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 50_000.0}
        sizes = {
            "vocab_size": self._tokenizer.get_vocab_size(),
            "eos_token_id": self._tokenizer.token_to_id(END),
            "max_position_embeddings": CONTEXT,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "v_head_dim": 16,
        }
        config = MiMoV2FlashConfig(
            **small_mimo.SHARED_KEYS | sizes,
            layer_types=["full_attention", "sliding_attention"],
            mlp_layer_types=["dense", "dense"],
            sliding_window=128,
            rope_parameters={"full_attention": rope, "sliding_attention": rope},
        )
        model = small_mimo.randomise(MiMoV2FlashForCausalLM(config))
        model.lm_head.weight.data *= 1e-3
        return model
