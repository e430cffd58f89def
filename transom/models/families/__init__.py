"""One module per `model_type`, named after it, with a `build(spec, weights)` function."""
