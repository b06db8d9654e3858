"""One driver for each interface.

`drive(implementation, workload)` starts the server, checks one whole answer, and gives a function
that loads it for some seconds and returns a `Sample`. Timed answers are checked too, cheaply.
"""
