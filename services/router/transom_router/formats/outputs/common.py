"""The common format, which is also asked of a model whose template knows no tools.

<think>...</think><tool_call>{"name": "NAME", "arguments": {"KEY": VALUE}}</tool_call>
"""

from transom_router.formats.call_grammar import JsonCallGrammar
from transom_router.formats.format import Sample
from transom_router.formats.tagged import TaggedFormat


class Common(TaggedFormat):
    how_to_call = JsonCallGrammar.how_to_call
    call_grammar = JsonCallGrammar
    is_spaced = True

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return True
