"""What must hold of our parsers for any input. Each target takes atheris's source of data."""
