"""Checks that take too long for the tests. `scripts/trial` starts them."""
