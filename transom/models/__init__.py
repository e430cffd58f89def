"""Model families, and the layers and checkpoint reader that they share."""
