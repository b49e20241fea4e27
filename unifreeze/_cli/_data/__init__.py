"""Labelled images for the command line, from folders and arrays."""
