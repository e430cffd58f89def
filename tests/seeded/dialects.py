"""For each output format: a small template with the published one's habits, and how a model writes a turn."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from tests.seeded import agent_mimo, small_mimo

VOCAB_SIZE = small_mimo.VOCAB_SIZE + 46

_CHATML = r"""
{{- "<|im_start|>system\n" + tools | tojson + "<|im_end|>\n" if tools }}
{%- for m in messages %}
    {{- "<|im_start|>" + m.role + "\n" }}
    {%- if m.role == "assistant" %}TURN{% else %}{{ "" + m.content }}{% endif %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""
_QWEN3 = _CHATML.replace(
    "TURN",
    r"""
    {{- "<think>\n" + m.reasoning_content.strip("\n") + "\n</think>\n\n" if m.reasoning_content }}
    {{- m.content.lstrip("\n") }}
    {%- for call in m.tool_calls %}
        {{- "\n" if m.content or not loop.first }}
        {{- "<tool_call>\n" + call.function | tojson + "\n</tool_call>" }}
    {%- endfor %}""",
)
_QWEN3 += r"""{{ "<think>\n\n</think>\n\n" if add_generation_prompt and enable_thinking is false }}"""
_CODER = "{# Some with these calls also write <think>. #}" + _CHATML.replace(
    "TURN",
    r"""
    {{- m.content.strip() + ("\n\n" if m.content and m.tool_calls else "") }}
    {%- for call in m.tool_calls %}
        {{- "\n" if not loop.first }}
        {{- "<tool_call>\n<function=" + call.function.name + ">\n" }}
        {%- for key, value in call.function.arguments | items %}
            {{- "<parameter=" + key + ">\n" + (value if value is string else value | tojson) }}
            {{- "\n</parameter>\n" }}
        {%- endfor %}
        {{- "</function>\n</tool_call>" }}
    {%- endfor %}""",
)
_HARMONY = r"""
{{- "<|start|>system<|message|>" + strftime_now("%F") + " " + reasoning_effort | default("medium") }}
{%- for tool in tools or [] %}
    {{- "\n" + tool.function.name + ": " + tool.function.description }}
    {%- for schema in ((tool.function.parameters or {}).properties or {}).values() if schema.enum %}
        {{- " = " + schema.default if schema.default is defined }}
    {%- endfor %}
{%- endfor %}
{{- "<|end|>" }}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {{- raise_exception("text and thinking") if m.content and m.thinking }}
        {%- if m.content or m.thinking %}
            {{- "<|start|>assistant<|channel|>analysis<|message|>" + (m.content or m.thinking) + "<|end|>" }}
        {%- endif %}
        {{- "<|start|>assistant to=functions." + m.tool_calls[0].function.name + "<|channel|>commentary" }}
        {{- " json<|message|>" + m.tool_calls[0].function.arguments | tojson + "<|call|>" }}
    {%- elif m.role == "tool" %}
        {{- "<|start|>functions." + loop.previtem.tool_calls[0].function.name }}
        {{- "<|message|>" + m.content + "<|end|>" }}
    {%- else %}
        {{- "<|start|>" + m.role + ("<|channel|>final" if m.role == "assistant" else "") }}
        {{- "<|message|>" + m.content + "<|end|>" }}
    {%- endif %}
{%- endfor %}
{{- "<|start|>assistant" if add_generation_prompt }}"""
_MUSE = r"""
{{- "<|start|>system<|message|>" + strftime_now("%F") + " " + reasoning_strength | default("high") }}
{%- for tool in tools or [] %}
    {{- "\n" + tool.function.name + tool.function.description + tool.function.parameters | tojson }}
{%- endfor %}
{{- "<|eot|>" }}
{%- for m in messages %}
    {{- "<|start|>assistant to=self<|message|>" + m.reasoning_content + "<|eom|>" if m.reasoning_content }}
    {%- for call in m.tool_calls %}
        {{- "<|start|>assistant to=" + call.function.name + "<|message|><atem:function_calls>\n" }}
        {{- '<atem:invoke name="' + call.function.name + '">\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<atem:parameter name="' + key + '">' + (value if value is string else value | tojson) }}
            {{- "</atem:parameter>\n" }}
        {%- endfor %}
        {{- "</atem:invoke>\n</atem:function_calls>" + ("<|eot|>" if loop.last else "<|eom|>") }}
    {%- else %}
        {{- "<|start|>" + m.role + {"assistant": " to=user", "tool": " " ~ m.name}.get(m.role, "") }}
        {{- "<|message|>" + m.content + "<|eot|>" }}
    {%- endfor %}
{%- endfor %}
{{- "<|start|>assistant" if add_generation_prompt }}"""
_GEMMA = r"""
{%- macro show(value) %}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping %}
        {{- "{" }}
        {%- for k, v in value | dictsort %}{{ "," if not loop.first }}{{ k }}:{{ show(v) }}{% endfor %}}
    {%- elif value is sequence %}[{% for v in value %}{{ "," if not loop.first }}{{ show(v) }}{% endfor %}]
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{{- "<|turn>system\n" + ("<|think|>" if enable_thinking else "") }}
{%- for tool in tools or [] %}<|tool>{{ tool.function.name }}<tool|>{% endfor %}
{{- "<turn|>\n" }}
{%- for m in messages if m.role != "tool" %}
    {{- "<|turn>" + m.role.replace("assistant", "model") + "\n" if m.role != (loop.previtem or {}).role }}
    {%- set thought = m.tool_calls and m.reasoning_content %}
    {{- "<|channel>thought\n" + thought + "\n<channel|>" if thought }}
    {%- for call in m.tool_calls %}
        {{- "<|tool_call>call:" + call.function.name + show(call.function.arguments) + "<tool_call|>" }}
    {%- endfor %}
    {%- for call in m.tool_calls %}
        {%- for result in messages if result.tool_call_id == call.id %}
            {{- "<|tool_response>" + call.function.name + show("" + result.content) + "<tool_response|>" }}
        {%- endfor %}
    {%- endfor %}
    {{- m.content + "<turn|>\n" if m.content or not m.tool_calls }}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != "tool" %}
    {{- "<|turn>model\n" + ("" if enable_thinking else "<|channel>thought\n<channel|>") }}
{%- endif %}"""


def _dump(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else _dump(value)


def _mimo(thought, text, calls):
    """As V2.6 writes it, with no line breaks."""

    def call(name, arguments):
        values = "".join(f"<parameter={key}>{_bare(value)}</parameter>" for key, value in arguments.items())
        return f"<tool_call><function={name}>{values}</function></tool_call>"

    return f"<think>{thought}</think>" * bool(thought) + text + "".join(call(*each) for each in calls)


def _qwen3(thought, text, calls):
    written = [
        f"<tool_call>\n{_dump({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
    ]
    return f"<think>\n{thought}\n</think>\n\n" * bool(thought) + "\n".join(filter(None, [text, *written]))


def _coder(thought, text, calls):
    def call(name, arguments):
        values = "".join(
            f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"

    return _qwen3(thought, "\n\n".join(filter(None, [text, "\n".join(call(*each) for each in calls)])), [])


def _harmony(thought, text, calls):
    bodies = [f"analysis<|message|>{thought}"] if thought else []
    bodies += [f"{'commentary' if calls else 'final'}<|message|>{text}"] if text or not calls else []
    bodies += [f"commentary to=functions.{name} <|constrain|>json<|message|>{_dump(a)}" for name, a in calls]
    return "<|end|><|start|>assistant".join(f"<|channel|>{body}" for body in bodies)


def _muse(thought, text, calls):
    def call(name, arguments):
        values = (f'<atem:parameter name="{k}">{_bare(v)}</atem:parameter>\n' for k, v in arguments.items())
        invoke = f'<atem:invoke name="{name}">\n{"".join(values)}</atem:invoke>'
        return name, f"<atem:function_calls>\n{invoke}\n</atem:function_calls>"

    messages = [("self", thought)] * bool(thought) + [("user", text)] * bool(text or not calls)
    messages += [call(*each) for each in calls]
    return "<|eom|><|start|>assistant".join(f" to={to}<|message|>{body}" for to, body in messages)


def _gemma(thought, text, calls):
    def show(value):
        if isinstance(value, dict):
            return f"{{{','.join(f'{key}:{show(each)}' for key, each in sorted(value.items()))}}}"
        if isinstance(value, list):
            return f"[{','.join(map(show, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else _dump(value)

    written = "".join(f"<|tool_call>call:{name}{show(arguments)}<tool_call|>" for name, arguments in calls)
    return f"<|channel>thought\n{thought}\n<channel|>" * bool(thought) + text + written


class Dialect(NamedTuple):
    template: str
    tokens: tuple[str, ...]
    write: Callable  # a turn's thought, text and calls, without its stop
    stops: tuple[str, str] = ("<|im_end|>", "<|im_end|>")  # after an answer, and after calls


_HEADERS = ("<|start|>", "<|message|>")
_GEMMA_TAGS = [f"<{a}{name}{b}>" for name in ("turn", "channel", "tool") for a, b in (("|", ""), ("", "|"))]
_GEMMA_TAGS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|think|>", '<|"|>']
DIALECTS = {
    "mimo": Dialect(agent_mimo.TEMPLATE.replace("\\n", ""), agent_mimo.MARKERS, _mimo),
    "qwen3": Dialect(_QWEN3, agent_mimo.MARKERS, _qwen3),
    "qwen3_coder": Dialect(_CODER, agent_mimo.MARKERS, _coder),
    "harmony": Dialect(
        _HARMONY,
        (*_HEADERS, "<|channel|>", "<|constrain|>", "<|end|>", "<|return|>", "<|call|>"),
        _harmony,
        ("<|return|>", "<|call|>"),
    ),
    "muse": Dialect(_MUSE, (*_HEADERS, "<|eom|>", "<|eot|>"), _muse, ("<|eot|>", "<|eot|>")),
    "gemma4": Dialect(_GEMMA, tuple(_GEMMA_TAGS), _gemma, ("<turn|>", "<|tool_response>")),
}


def dress(folder, dialect, *, has_tokens=True):
    """Gives a saved model the dialect's template and tokens. No config names its stops."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(dialect.tokens) if has_tokens else [])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": dialect.template}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCAB_SIZE}))
    return folder
