"""Self-contained pages: no script, no outside file, and no way for text to become markup."""
