"""The Trainer: data, the epoch loop, and following a policy from step to step."""
