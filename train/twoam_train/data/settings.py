"""The `[data]` table."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from twoam.calibration import Calibration
from twoam.config import Settings
from twoam.embodiment import Embodiment
from twoam.embodiment.description import CameraName
from twoam.embodiment.rotations import RotationName
from twoam.errors import InputError
from twoam.kinematics import Chain
from twoam.messages import MAX_CAMERAS, STANDARD_VIEWS
from twoam.spec import Side
from twoam.trials import Outcome

Steps = Annotated[int, Meta(ge=0)]
Columns = str | Annotated[tuple[str, ...], Meta(min_length=1)]
CAMERA_PREFIX, TASK_INDEX = "observation.images.", "task_index"


class DataSet(Settings, frozen=True, kw_only=True, tag_field="format"):
    path: str
    weight: Annotated[float, Meta(gt=0)] = 1.0
    """How often each of its frames is drawn, against the frames of other sets."""
    skip: tuple[str, ...] = ()
    """Episodes to leave out, by the names that errors give them or by glob patterns."""
    camera: Calibration | None = None
    objects: tuple[tuple[str, str], ...] = ()
    """The item and destination of each pick and place in turn, for data that does not name them."""
    level: bool = True
    """Objects come to rest at about the height they were taken from, even if dropped. False for shelves and stacks."""


class LiberoMemSet(DataSet, frozen=True, kw_only=True, tag="libero-mem"):
    metainfo: str | None = None
    """The file of boxes and subgoals. By default, the `*metainfo.json` beside the HDF5 files."""
    render_size: Side = 256
    """For files that hold states alone."""


class LeRobotSet(DataSet, frozen=True, kw_only=True, tag="lerobot"):
    layout: RotationName | Literal["libero"] | None = None
    """The rotation that lies between xyz and the gripper in a state and an action, or LIBERO's own columns."""
    embodiment: str | Embodiment | None = None
    """In place of `layout`, the set's cameras and parts in full: a shipped name, a file, or a table."""
    kinematics: Literal["franka"] | Chain | None = None
    """What gives poses from the set's joints."""
    agent_view: str = CAMERA_PREFIX + "agent_view"
    wrist_view: str = CAMERA_PREFIX + "wrist_view"
    cameras: Annotated[dict[CameraName, str], Meta(max_length=MAX_CAMERAS)] = field(default_factory=dict)
    """In place of those two, each camera's name and column. The first is the agent view."""
    state: Columns = "observation.state"
    action: Columns = "action"
    task: str = TASK_INDEX
    """The column of instructions, as text or as numbers in meta/tasks."""
    action_holds: Literal["pose", "gripper"] = "pose"
    """With `gripper`, only an action's last number is read, and the pose measured on the next frame is the label."""
    gripper: tuple[float, float] | None = None
    """The values that mean open and closed in an action."""
    state_gripper: tuple[float, float] | None = None
    """The same in a state, if they differ."""
    gripper_is_width: bool | None = None
    """An action asks for the object's own width, and not for shut fingers. By default the episodes show which."""
    starts_closed: bool = False
    """Episodes do start with the fingers shut, which is otherwise a sign of a reversed gripper."""
    mirrored: bool | None = None
    """The images are stored flipped left to right. By default only LIBERO's are."""

    def __post_init__(self) -> None:
        if (self.layout is None) == (self.embodiment is None):
            raise InputError("say what a LeRobot set's numbers are, with either `layout` or `embodiment`")
        if self.layout and not self.gripper:
            raise InputError("`layout` needs `gripper`: the values that mean [open, closed] in an action")
        if self.cameras and any(getattr(self, key) != CAMERA_PREFIX + key for key in STANDARD_VIEWS):
            raise InputError("`cameras` replaces agent_view and wrist_view. List them in it")
        if any(ends and ends[0] == ends[1] for ends in (self.gripper, self.state_gripper)):
            raise InputError("a gripper's open and closed values must differ")


class RecordingSet(DataSet, frozen=True, kw_only=True, tag="recording"):
    outcomes: tuple[Outcome, ...] | None = None
    """The trials to take whole. By default the successes, or the unmarked ones of a file in which none is judged."""


class Wording(Settings, frozen=True):
    """Subtask sentences. The defaults are those that twoam's Agent sends."""

    pick: str = "pick up the {item}"
    place: str = "place the {item} on the {destination}"

    def sentences(self, item: str | None, destination: str | None) -> tuple[str, str]:
        """With no name, an item is an object. It is placed on the table, or on a target if the data names nothing."""
        item, destination = item or "object", destination or ("table" if item else "target")
        pick, place = (
            text.replace("{item}", item).replace("{destination}", destination) for text in (self.pick, self.place)
        )
        return pick, place


class DataSettings(Settings, frozen=True):
    sets: tuple[LiberoMemSet | LeRobotSet | RecordingSet, ...] = ()
    action_label: Literal["goal", "next_pose"] = "goal"
    """The controller's goal, or the paper's label: the pose measured on the next frame, which lags behind it."""
    move_window: tuple[Steps, Steps] = (10, 20)
    """A move hint is where the hand will be this many steps later."""
    instruction_probability: Annotated[float, Meta(ge=0, le=1)] | None = None
    """How often the episode's own instruction stands in for the subtask. By default it depends on the labels."""
    holdout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The share of episodes that is kept out of training, to measure the error on."""
    wording: Wording = Wording()
    source: str | None = None
    """`module:function` that is given `options` and the contract and returns a `Source`, in place of `sets`."""
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.sets) == bool(self.source):
            raise InputError("give either [[data.sets]] or data.source")
        if self.move_window[0] > self.move_window[1]:
            raise InputError("move_window must be [first, last], with first no later than last")
