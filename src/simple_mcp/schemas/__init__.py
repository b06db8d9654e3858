"""Type hints and JSON Schemas: publishing them, and reading values by them."""
