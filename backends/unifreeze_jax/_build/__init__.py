"""The build part of the protocol: the engine's own layers from specs."""
