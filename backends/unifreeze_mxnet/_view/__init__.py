"""The view part of the protocol: a model's layers and values, and what keeps them frozen."""
