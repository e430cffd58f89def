"""A small MiMo with MiMo's chat format, and the one dialogue that it can be overfitted to."""

import json

import torch
from tokenizers import Tokenizer
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM, PreTrainedTokenizerFast

from tests.seeded import small_mimo

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
TEMPLATE = """
{%- set has_system = messages[0].role == "system" %}
{{- "<|im_start|>system\\n" + (messages[0].content if has_system else "Be brief.") }}
{%- for tool in tools or [] %}
    {{- "\\n<function><name>" + tool.function.name + "</name>" }}
    {{- (tool.function.parameters or {}).properties | list | join(",") + "</function>" }}
{%- endfor %}
{{- "<|im_end|>" }}
{%- for m in messages[has_system | int:] %}
    {%- if m.role == "assistant" %}
        {{- "<|im_start|>assistant\\n<think>" + (m.reasoning_content or "") + "</think>" + m.content }}
        {%- for call in m.tool_calls %}
            {{- "<tool_call>\\n<function=" + call.function.name + ">\\n" }}
            {%- for key, value in call.function.arguments | items %}
                {%- set shown = value | tojson if value is iterable and value is not string else value %}
                {{- "<parameter=" ~ key ~ ">" ~ shown ~ "</parameter>\\n" }}
            {%- endfor %}
            {{- "</function>\\n</tool_call>" }}
        {%- endfor %}
        {{- "<|im_end|>" }}
    {%- elif m.role == "tool" %}
        {{- "<|im_start|>tool\\n" if loop.previtem.role != "tool" }}
        {{- "<tool_response>\\n" + m.content + "\\n</tool_response>\\n" }}
        {{- "<|im_end|>" if loop.last or loop.nextitem.role != "tool" }}
    {%- else %}
        {{- "<|im_start|>" + m.role + "\\n" + m.content + "<|im_end|>" }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" + ("<think></think>" if enable_thinking is false else "") }}
{%- endif %}"""

FUNCTIONS = [
    {
        "name": "write",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string"}, "sync": {"type": "boolean"}},
            "required": ["text"],
        },
    },
    {"name": "add", "parameters": {"type": "object", "properties": {"of": {"type": "array"}}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
SYSTEM, QUESTION = "You code.", "Save it, then sum."
THOUGHTS, PREFACE, ANSWER = ["Two steps.\n", "Both ran."], "On it. ", "Saved 한🙂, sum 3."
CALLS = [("write", {"text": '\n "42" & 한\n', "sync": True}), ("add", {"of": [1, 2]})]
RESULTS = ["ok", "3"]
DIALOGUE = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {
        "role": "assistant",
        "reasoning_content": THOUGHTS[0],
        "content": PREFACE,
        "tool_calls": [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS],
    },
    *({"role": "tool", "content": result} for result in RESULTS),
    {"role": "assistant", "reasoning_content": THOUGHTS[1], "content": ANSWER},
]


def build_model():
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 300.0}
    sizes = {
        "vocab_size": small_mimo.VOCAB_SIZE + len(MARKERS),
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = MiMoV2FlashConfig(
        **small_mimo.SHARED_KEYS | sizes,
        layer_types=["full_attention", "sliding_attention"],
        mlp_layer_types=["dense", "dense"],
        sliding_window=small_mimo.WINDOW,
        rope_parameters={"full_attention": rope, "sliding_attention": rope},
        attn_implementation="eager",
    )
    return small_mimo.randomise(MiMoV2FlashForCausalLM(config))


def save(model, folder):
    """As in Xiaomi's tokenizer, markers are added tokens that are not special."""
    small_mimo.save(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_tokens(folder, messages, **options):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), chat_template=TEMPLATE)
    return tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False, **options)


def overfit(folder):
    model = build_model()
    tokens = torch.tensor(reference_tokens(save(model, folder), DIALOGUE))
    first = len(reference_tokens(folder, DIALOGUE[:2], add_generation_prompt=True))
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(500):
        logits = model(tokens[None]).logits[0, first - 1 : -1]
        losses = torch.nn.functional.cross_entropy(logits, tokens[first:], reduction="none")
        if losses.max() < 0.2:
            return save(model, folder)
        optimiser.zero_grad()
        losses.mean().backward()
        optimiser.step()
    raise AssertionError("the model did not learn its dialogue")
