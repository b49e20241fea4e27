"""Holding the policy in a training loop of the user's own."""
