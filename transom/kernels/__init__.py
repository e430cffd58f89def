"""The operations that models are made of: a plain reference, and tuned back ends that must match it."""
