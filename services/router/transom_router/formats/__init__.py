"""How models write reasoning, tool calls and JSON: parsers, and grammars that enforce them."""
