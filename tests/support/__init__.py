"""What the tests share: real programs, real servers, and the protocol's messages."""
