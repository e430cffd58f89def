"""A worker's processes: an HTTP front, and an engine process for each rank."""
