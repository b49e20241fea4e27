"""The cache: bytes by key, within a budget. It knows no model and no engine."""
