"""Reads the YAML and JSON files that people write, and reports each mistake with its line."""
