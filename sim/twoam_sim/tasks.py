"""The ten LIBERO-Mem tasks (Chung et al., arXiv:2511.11478), in their four scenes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from twoam.errors import InputError

Kind = Literal["bowl", "bottle", "cream cheese", "basket", "plate"]

CATEGORIES: dict[Kind, str] = {
    "bowl": "akita_black_bowl",
    "bottle": "wine_bottle",
    "cream cheese": "cream_cheese",
    "basket": "basket",
    "plate": "plate",
}
"""LIBERO's name for each kind of object. Its objects are called `<category>_<number>`."""

B1, B2, B3 = (f"akita_black_bowl_{number}" for number in (1, 2, 3))
P1, P2, P3, P4 = (f"plate_{number}" for number in (1, 2, 3, 4))
BOTTLE, CHEESE, K1, K2 = "wine_bottle_1", "cream_cheese_1", "basket_1", "basket_2"
CENTER = "the_center"


class Region(NamedTuple):
    """A rectangle on the table, in metres from its middle. x runs towards the camera, and y to the image's right."""

    x_min: float
    y_min: float
    x_max: float
    y_max: float


CENTER_REGION = Region(-0.10, -0.17, 0.25, 0.20)


class Goal(NamedTuple):
    """Pick `item` up; put what is held at `place`; or, with both, do the whole move. With neither, stay."""

    item: str | None = None
    place: str | None = None


class Move(NamedTuple):
    """A subgoal: `item` is on a plate, in a basket, or at the centre of the table."""

    item: str
    place: str


@dataclass(frozen=True, eq=False)
class Scene:
    name: str
    starts: dict[str, str | Region]
    """Each object, in the order of the official state vector, and the region or the object on which it starts."""
    cabinet: bool
    official_task: int
    """The task whose official start states serve this scene."""

    @property
    def objects(self) -> tuple[str, ...]:
        return tuple(self.starts)

    @property
    def stacked(self) -> list[Move]:
        """Each object that starts on another, with that one."""
        return [Move(name, at) for name, at in self.starts.items() if isinstance(at, str)]


@dataclass(frozen=True)
class Task:
    number: int
    instruction: str
    scene: Scene
    horizon: int
    """Control steps, after the scene has settled."""
    branches: tuple[tuple[Move, ...], ...]
    """Any one of these sequences solves the task."""


def kind_of(name: str) -> Kind:
    return _KINDS[name.rpartition("_")[0]]


def find_task(number: int) -> Task:
    if number not in TASKS:
        raise InputError(f"there is no task {number}: LIBERO-Mem's tasks run from 1 to {len(TASKS)}")
    return TASKS[number]


_KINDS = {category: kind for kind, category in CATEGORIES.items()}
_MIDDLE = Region(-0.25, -0.15, 0.10, 0.15)

LIFTING = Scene(
    "lifting",
    {
        B1: P1,
        BOTTLE: P2,
        P1: Region(-0.25, -0.15, 0.12, -0.01),
        P2: Region(-0.25, 0.05, 0.12, 0.20),
        P3: Region(-0.25, -0.15, 0.12, 0.20),
    },
    cabinet=True,
    official_task=1,
)
SWAPPING = Scene("swapping", {B1: P1, B2: P2, P1: _MIDDLE, P2: _MIDDLE, P3: _MIDDLE}, cabinet=True, official_task=7)
ROTATING = Scene(
    "rotating",
    {
        B1: P1,
        B2: P2,
        B3: P3,
        P1: Region(-0.25, -0.15, 0.10, -0.05),
        P2: Region(-0.25, 0.00, 0.10, 0.10),
        P3: Region(-0.25, 0.15, 0.10, 0.25),
        P4: Region(-0.25, -0.15, 0.10, 0.25),
    },
    cabinet=True,
    official_task=8,
)
BASKETS = Scene(
    "baskets",
    {
        CHEESE: Region(0.00, -0.17, 0.02, 0.20),
        K1: Region(-0.21, 0.15, -0.19, 0.17),
        K2: Region(-0.21, -0.10, -0.19, -0.08),
    },
    cabinet=False,
    official_task=9,
)
SCENES = {scene.name: scene for scene in (LIFTING, SWAPPING, ROTATING, BASKETS)}

_BOWL_BACK, _BOTTLE_BACK = (Move(B1, P1),), (Move(BOTTLE, P2),)
_CHEESE_FIRST = "put the cream cheese in the nearest basket and place"

TASKS = {
    task.number: task
    for task in (
        Task(1, "pick up the bowl and place it back on the plate", LIFTING, 200, (_BOWL_BACK,)),
        Task(2, "lift the bottle and put it down on the plate", LIFTING, 290, (_BOTTLE_BACK,)),
        Task(3, "lift the bowl and place it back on the plate 3 times", LIFTING, 320, (_BOWL_BACK * 3,)),
        Task(4, "pick up the bottle and put it down the plate 3 times", LIFTING, 370, (_BOTTLE_BACK * 3,)),
        Task(5, "lift the bowl and place it back on the plate 5 times", LIFTING, 450, (_BOWL_BACK * 5,)),
        Task(6, "pick up the bowl and place it on the plate 7 times", LIFTING, 655, (_BOWL_BACK * 7,)),
        Task(
            7,
            "swap the 2 bowls on their plates using the empty plate",
            SWAPPING,
            480,
            ((Move(B1, P3), Move(B2, P1), Move(B1, P2)), (Move(B2, P3), Move(B1, P2), Move(B2, P1))),
        ),
        Task(
            8,
            "rotate the 3 bowls on their plates from left to right using the empty plate",
            ROTATING,
            675,
            ((Move(B1, P4), Move(B2, P1), Move(B3, P2), Move(B1, P3)),),
        ),
        Task(
            9,
            f"{_CHEESE_FIRST} that basket in the center",
            BASKETS,
            390,
            ((Move(CHEESE, K1), Move(K1, CENTER)), (Move(CHEESE, K2), Move(K2, CENTER))),
        ),
        Task(
            10,
            f"{_CHEESE_FIRST} the empty basket in the center",
            BASKETS,
            390,
            ((Move(CHEESE, K1), Move(K2, CENTER)), (Move(CHEESE, K2), Move(K1, CENTER))),
        ),
    )
}
