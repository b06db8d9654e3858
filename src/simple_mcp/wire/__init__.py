"""What travels and how: messages, errors, streams, revisions and limits."""
