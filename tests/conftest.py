"""What holds for the whole test run."""

import signal

# A background job starts with SIGINT ignored, and the servers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
