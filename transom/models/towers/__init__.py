"""Vision and audio towers, with the preprocessing and the prompt layout that belong to each model."""
