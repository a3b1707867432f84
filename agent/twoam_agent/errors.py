"""The ways in which a request to the VLM fails, by what can be done about each."""

from twoam.errors import TwoamError


class BadReply(TwoamError):
    """The server's answer cannot be used, and asking again may help."""


class Busy(BadReply):
    """The server is overloaded or restarting."""


class CutShort(BadReply):
    """The reply ran out of tokens, often because the model thought first."""


class Looping(BadReply):
    """A schema's grammar allows endless whitespace, and the model got stuck in it."""


class Refused(TwoamError):
    """The server does not take the request, and the schema may be why."""


class TooLong(TwoamError):
    """The prompt has more tokens or pictures than the server takes."""
