"""What a prefill and a decode worker each add to the shared scheduler."""
