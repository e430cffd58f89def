r"""Qwen3-Coder's format: MiMo's tags, with a line break on each side of a value that is no part of it.

TEXT\n\n<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>
"""

from transom_router.formats.format import Sample
from transom_router.formats.tag_parser import TrimmingParser
from transom_router.formats.tagged import TaggedFormat
from transom_router.formats.xml_calls import XmlTags
from transom_router.formats.xml_grammar import XmlCallGrammar

_TAGS = XmlTags(pad="\n")


class _Parser(TrimmingParser):
    xml_tags = _TAGS


class _CallGrammar(XmlCallGrammar):
    tags = _TAGS


class Qwen3Coder(TaggedFormat):
    stops = ("<|im_end|>", "<|endoftext|>")
    how_to_call = f"To call it, write <tool_call>{_TAGS.example}</tool_call>"
    call_grammar = _CallGrammar
    reader = _Parser
    is_spaced = True

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return "<parameter=KEY>\nVALUE\n</parameter>" in sample.shown
