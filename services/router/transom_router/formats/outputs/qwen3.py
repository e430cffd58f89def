r"""Qwen3's format: the common one, with line breaks that the template writes again.

<think>\n...\n</think>\n\nTEXT\n<tool_call>\n{"name": "NAME", "arguments": {"KEY": VALUE}}\n</tool_call>
"""

from transom_router.formats.call_grammar import JsonCallGrammar
from transom_router.formats.format import Sample
from transom_router.formats.tag_parser import TrimmingParser
from transom_router.formats.tagged import TaggedFormat
from transom_router.request.toolbox import HOW_TO_CALL


class Qwen3(TaggedFormat):
    stops = ("<|im_end|>", "<|endoftext|>")
    how_to_call = HOW_TO_CALL
    call_grammar = JsonCallGrammar
    reader = TrimmingParser
    is_spaced = True

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return "<think>\nTHOUGHT\n</think>\n\n<tool_call>\n{" in sample.shown
