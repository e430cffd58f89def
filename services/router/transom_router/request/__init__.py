"""The one chat request that every API is read into, and the bounds on reading it."""
