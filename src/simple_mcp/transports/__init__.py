"""Transports move bytes and messages. They know no methods."""
