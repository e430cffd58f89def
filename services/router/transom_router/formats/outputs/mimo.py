"""MiMo's format. V2.5 has a line break between two tags of a call, and V2.6 has none.

<think>...</think><tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
"""

from transom_router.formats.format import Sample
from transom_router.formats.tagged import TaggedFormat
from transom_router.formats.xml_calls import XmlTags
from transom_router.formats.xml_grammar import XmlCallGrammar


class Mimo(TaggedFormat):
    how_to_call = f"To call it, write <tool_call>{XmlTags().example}</tool_call>"
    call_grammar = XmlCallGrammar

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return (sample.is_for_tools or cls.knows_tools(sample.source)) and XmlTags().function in sample.source
