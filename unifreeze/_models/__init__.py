"""The architectures that `load` knows, written once as specs."""
