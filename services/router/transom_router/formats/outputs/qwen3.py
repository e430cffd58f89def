r"""Qwen3's format: the common one, with line breaks that the template writes again.

<think>\n...\n</think>\n\nTEXT\n<tool_call>\n{"name": "NAME", "arguments": {"KEY": VALUE}}\n</tool_call>
"""

from transom_router.formats.call_grammar import JsonCallGrammar
from transom_router.formats.format import Sample
from transom_router.formats.tag_parser import TrimmingParser
from transom_router.formats.tagged import TaggedFormat


class Qwen3(TaggedFormat):
    stops = ("<|im_end|>", "<|endoftext|>")
    how_to_call = JsonCallGrammar.how_to_call
    call_grammar = JsonCallGrammar
    reader = TrimmingParser
    is_spaced = True

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        """Its Instruct templates show no reasoning."""
        is_spaced = "<think>\nTHOUGHT\n</think>\n\n" in sample.shown or "THOUGHT" not in sample.shown
        return is_spaced and "TEXT\n<tool_call>\n{" in sample.shown
