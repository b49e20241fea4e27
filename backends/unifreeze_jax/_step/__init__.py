"""The step part of the protocol: losses, gradients and updates."""
