"""The messages and conventions of each protocol, which `policy` sends and `serve` answers."""

import logging

QUIET_LOG = logging.Logger(__name__, logging.CRITICAL)
"""For websockets, which logs a traceback for every stranger who knocks, such as a probe that only opens the port."""
