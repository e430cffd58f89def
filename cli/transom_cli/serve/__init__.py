"""`transom serve`: all services as local processes."""
