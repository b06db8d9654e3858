"""Extensions of the protocol, and the seam on which they are built."""

from .apps import App, Apps, shows_apps
from .deferral import Deferred, is_resumed
from .seam import (
    Extension,
    Method,
    Quota,
    RawJson,
    camel_case,
    definition_of,
    depend_on,
    in_request,
    on_shutdown_signal,
    result_of,
)
from .skills import Skills
from .tasks import Task, Tasks
from .tracing import Tracing

__all__ = [
    "App",
    "Apps",
    "Deferred",
    "Extension",
    "Method",
    "Quota",
    "RawJson",
    "Skills",
    "Task",
    "Tasks",
    "Tracing",
    "camel_case",
    "definition_of",
    "depend_on",
    "in_request",
    "is_resumed",
    "on_shutdown_signal",
    "result_of",
    "shows_apps",
]
