"""Request and reply over ZeroMQ: the one layer under the policy's, the Agent's and the console's links."""

from twoam.wire.client import Client
from twoam.wire.errors import RemoteError, Unreachable, VersionError, WireError
from twoam.wire.server import Server

__all__ = ["Client", "RemoteError", "Server", "Unreachable", "VersionError", "WireError"]
