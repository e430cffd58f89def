"""A rank's GPU memory, host memory and CPUs."""
