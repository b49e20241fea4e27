"""Skipping frozen work while the model's own code runs."""
