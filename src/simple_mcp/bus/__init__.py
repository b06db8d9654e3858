"""The bus: how messages and handshake settings reach other nodes."""

from ..wire.errors import BusError
from .interface import Bus
from .mailbox import Mailbox
from .memory import MemoryBus
from .redis import RedisBus

__all__ = ["Bus", "BusError", "Mailbox", "MemoryBus", "RedisBus"]
