"""Reading the YAML and JSON files that people write, with the line of each mistake."""
