"""Fuzzes the target that it is given by name. The other arguments are libFuzzer's."""

import logging
import sys

import atheris

with atheris.instrument_imports(include=["simple_mcp", "ruamel"]):
    from . import authors, formats, requests, stores

name = sys.argv.pop(1)
[target] = [vars(one)[name] for one in (authors, formats, requests, stores) if name in vars(one)]
logging.disable(logging.WARNING)
atheris.Setup(sys.argv, lambda data: target(atheris.FuzzedDataProvider(data)))
atheris.Fuzz()
