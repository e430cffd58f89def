"""The CPU back end: C kernels, built for the host's vector unit on first use."""
