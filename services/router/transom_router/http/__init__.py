"""Where a request arrives: routes, keys, limits and replies."""
