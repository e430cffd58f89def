"""A model's files: finding them, and reading its config and tokenizer. No PyTorch here."""
