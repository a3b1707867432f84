"""Which client a full server gives up. Refusing newcomers instead would let idle ones lock a restarted robot out."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

MAX_CLIENTS = 64
SENIOR_CLIENTS = 16
"""This many of the earliest outlast any crowd that comes later. Peers' protocols cannot say which is the robot."""

T = TypeVar("T")


class Activity(NamedTuple):
    heard_s: float = 0.0
    """When the client's last message came. 0 until the first."""
    urgent: bool = False


def surplus(oldest_first: Mapping[T, Activity]) -> list[T]:
    """The clients to disconnect so that MAX_CLIENTS remain: the idlest that are not urgent, senior or the newest."""
    if len(oldest_first) <= MAX_CLIENTS:
        return []
    ranks = {
        client: (activity.urgent, place < SENIOR_CLIENTS, activity.heard_s)
        for place, (client, activity) in enumerate(list(oldest_first.items())[:-1])
    }
    return sorted(ranks, key=ranks.__getitem__)[: len(oldest_first) - MAX_CLIENTS]
