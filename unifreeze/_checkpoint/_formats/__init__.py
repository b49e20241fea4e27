"""The file formats of weights. No reader runs code from a file."""
