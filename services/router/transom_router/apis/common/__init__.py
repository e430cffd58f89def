"""What all APIs' answers share."""
