"""Which KV pages exist and who may use them. Integers only: the bytes live in the engine."""
