"""Real Redis servers and clusters, started by the code of examples/cluster."""

import contextlib
import runpy
import tempfile
from pathlib import Path

from .programs import ROOT, program

EXAMPLE = ROOT / "examples" / "cluster" / "cluster.py"
_example = runpy.run_path(str(EXAMPLE))


@contextlib.contextmanager
def running_redis():
    program("redis-server")
    with tempfile.TemporaryDirectory() as directory:
        redis = _example["Redis"](Path(directory))
        redis.start()
        try:
            yield redis
        finally:
            redis.stop()


@contextlib.contextmanager
def running_cluster(*app):
    program("redis-server")
    program("nginx")
    with _example["running"](*app) as cluster:
        yield cluster
        for node in cluster.nodes:
            assert "Traceback" not in node.log.read_text()
