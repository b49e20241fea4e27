"""Labelled images and texts for the command line, from folders, tables and arrays."""
