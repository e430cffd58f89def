"""What the services share: settings, probes, links, and a worker's front and ranks."""
