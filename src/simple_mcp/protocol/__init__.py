"""The protocol itself: dispatch, the methods, and the edges of its two eras."""
