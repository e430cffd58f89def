"""Each API's body is read into one chat request, and its answer is written in its own shape."""
