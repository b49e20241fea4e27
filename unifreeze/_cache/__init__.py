"""The frozen prefix within a `fit`: cut off, run on faster kernels, and cached."""
