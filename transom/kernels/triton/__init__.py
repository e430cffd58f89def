"""The GPU back end, in Triton: paged attention, FP8 products, routed experts, norms and gates."""
