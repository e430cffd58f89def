"""A request's time on the workers, and its tokens' way back to text."""
