"""What every service has: an HTTP server, links to the others, and logs."""
