"""How workers reach each other: one small interface, whose implementations all give the same bits."""

from abreast.transport.base import Span, Transport
from abreast.transport.connection import connect
from abreast.transport.place import Place, find_place

__all__ = ["Place", "Span", "Transport", "connect", "find_place"]
