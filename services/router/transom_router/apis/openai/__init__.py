"""OpenAI's chat completions and completions, and vLLM's tokenising routes."""
