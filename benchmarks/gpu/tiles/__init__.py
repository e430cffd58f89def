"""Times candidate tilings beside library kernels, and writes the winners as tile tables."""
