"""Request bodies. Those of the other APIs translate to `ChatBody`."""
