import msgspec
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from twoam import Command, Observation, embodiment
from twoam.embodiment import POSE_AND_GRIPPER, Embodiment, Gripper, Joints, Numbers, Pose, Wording, vectors
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.kinematics import Chain

SPECIAL = [[0, 0, 0], [np.pi, 0, 0], [0, np.pi, 0], [0, 0, np.pi], [0.3, np.pi / 2, -1], [0.3, -np.pi / 2, 2]]
TURNS = Rotation.concatenate([Rotation.random(500, np.random.default_rng(0)), Rotation.from_euler("xyz", SPECIAL)])
XYZ = np.random.default_rng(1).normal(size=(len(TURNS), 3))
POSES = np.hstack([XYZ, TURNS.as_quat() * np.random.default_rng(2).choice([-1, 1], (len(TURNS), 1))])
IMAGE = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)

FORMS = {
    "xyzw": lambda r: r.as_quat(),
    "wxyz": lambda r: r.as_quat(scalar_first=True),
    "rotvec": lambda r: r.as_rotvec(),
    "rotvec_down": lambda r: r.as_rotvec(),
    "rpy": lambda r: r.as_euler("xyz"),
    "6d_rows": lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
    "6d_columns": lambda r: r.as_matrix().mT[:, :2].reshape(-1, 6),
    "matrix": lambda r: r.as_matrix().reshape(-1, 9),
}


def assert_same_poses(found, xyz, turns):
    np.testing.assert_allclose(found[..., :3], xyz, atol=1e-9)
    assert (Rotation.from_quat(found[..., 3:]) * turns.inv()).magnitude().max() < 1e-7


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("form", FORMS)
def test_every_rotation_form_means_what_scipy_means(form):
    part = Pose(rotation=form)
    theirs = np.hstack([XYZ, FORMS[form](TURNS)])
    assert part.width == theirs.shape[1] and part.flaw(theirs) is None
    assert_same_poses(part.decode(theirs), XYZ, TURNS)
    assert_same_poses(part.decode(part.encode(POSES)), XYZ, TURNS)
    if form not in ("xyzw", "wxyz", "rotvec_down"):  # The others have one spelling, away from the special turns.
        np.testing.assert_allclose(part.encode(POSES)[:500], theirs[:500], atol=1e-9)


def test_a_hand_that_points_down_has_a_rotation_vector_that_does_not_flip():
    turns = Rotation.from_rotvec(np.linspace(3.0, 3.3, 7)[:, None] * [1, 0, 0])
    found = Pose(rotation="rotvec_down").encode(np.hstack([XYZ[:7], turns.as_quat(canonical=True)]))
    np.testing.assert_allclose(found[:, 3], np.linspace(3.0, 3.3, 7))


def test_units_base_and_tool_are_applied():
    part = Pose(rotation="rpy", unit="mm", angle_unit="deg", base_m=(1, 0, 0.5), tool_rad=(0, 0, -np.pi / 2))
    tools = TURNS[:500] * Rotation.from_euler("z", -90, degrees=True)
    theirs = np.hstack([1000 * (XYZ[:500] + np.array([1, 0, 0.5])), tools.as_euler("xyz", degrees=True)])
    np.testing.assert_allclose(part.encode(POSES[:500]), theirs, atol=1e-7)
    assert_same_poses(part.decode(theirs), XYZ[:500], TURNS[:500])


def test_a_networks_six_numbers_are_made_orthonormal_and_parallel_ones_are_a_flaw():
    part = Pose(rotation="6d_columns")
    found = part.decode(np.array([0, 0, 0, 0, 2.0, 0, -0.9, 0.4, 0]))
    assert_same_poses(found, 0, Rotation.from_euler("z", 90, degrees=True))
    assert "independent axes" in part.flaw(np.array([0, 0, 0, 1.0, 0, 0, 2, 0, 0]))


def test_a_delta_counts_from_the_measured_value_and_a_velocity_from_the_last_target():
    measured, previous, action = np.array([1.0, 1]), np.array([2.0, 2]), np.array([90.0, -400])
    parts = {mode: Joints(count=2, unit="deg", mode=mode, clip=180) for mode in ("delta", "velocity")}
    turn = np.array([np.pi / 2, -np.pi])
    np.testing.assert_allclose(parts["delta"].target(action, measured, previous, 0.1), measured + turn)
    np.testing.assert_allclose(parts["velocity"].target(action, measured, previous, 0.1), previous + turn / 10)
    moved = Pose(mode="delta", rotation="rpy", unit="cm").target(np.r_[1, 2, 3, 0.1, 0.2, 0.3], POSES[0], POSES[1], 1)
    assert_same_poses(moved, XYZ[0] + [0.01, 0.02, 0.03], Rotation.from_euler("xyz", [0.1, 0.2, 0.3]) * TURNS[0])


def test_grippers_of_any_range_sign_or_number_of_fingers():
    assert Gripper(open=100, closed=0).decode(np.array([25.0])) == 0.75
    assert Gripper(open=(0.04, -0.04), closed=(0, 0)).decode(np.array([0.03, -0.01])) == pytest.approx(0.5)
    assert Gripper(open=-1, closed=1, binary=True).decode(np.array([[-0.1], [0.1]])).tolist() == [[0], [1]]
    assert Gripper(open=-1, closed=1, binary=True).encode(np.array([[0.4], [0.6]])).tolist() == [[-1], [1]]


def test_a_vector_is_reordered_and_converted_and_the_very_same_part_is_copied():
    fingers = Gripper(open=(0.04, -0.04), closed=(0, 0))
    robot = (Joints(count=2, arm="left"), Joints(count=2), Gripper(), fingers)
    state = np.array([1, 2, np.pi, 0, 0.5, 0.031, -0.009])
    wanted = (fingers, Joints(count=2, unit="deg"), Gripper(open=1, closed=-1))
    np.testing.assert_allclose(vectors.convert(state, robot, wanted), [0.031, -0.009, 180, 0, 0])
    with pytest.raises(InputError, match="2 joints of the right arm cannot be had from"):
        vectors.convert(state, robot, (Joints(count=2, arm="right"),))


def test_a_policy_is_shown_its_own_cameras_the_right_way_round_with_points_to_match():
    libero = embodiment.load("libero")
    state = np.array([0.5, 0, 0.3, 1, 0, 0, 0, 0.25])
    seen = libero.observe({"wrist_view": IMAGE + 1, "top": IMAGE, "agent_view": IMAGE}, state, POSE_AND_GRIPPER)
    assert list(seen.images) == ["image", "wrist_image"]
    np.testing.assert_array_equal(seen.images["wrist_image"], np.fliplr(IMAGE) + 1)
    np.testing.assert_allclose(seen.state, [-0.16, 0, 1.212, np.pi, 0, 0, 0.03, -0.03], atol=1e-6)
    assert libero.orient(Command("go", grasp=(100, 200))) == Command("go", grasp=(900, 200))
    with pytest.raises(InputError, match="wrist_image or wrist_view or image2, and the observation has image, top"):
        libero.select({"image": 1, "top": 2})
    with pytest.raises(InputError, match="has both image, agent_view"):
        libero.select({"image": 1, "agent_view": 2, "image2": 3})


def test_hints_are_written_in_the_declared_words():
    wording = Wording(grasp="Grasp at <{y}, {x}>.", separator="\n", point_range=224)
    assert wording.text(Command("a {x} cup", grasp=(500, 250), move=(1, 1))) == "a {x} cup\nGrasp at <56, 112>."
    with pytest.raises(InputError, match="only points"):
        wording.text(Command(move=(1, 1)))


@pytest.mark.parametrize(("name", "sizes"), [("libero", (8, 7, 20)), ("DROID", (8, 8, 15)), ("so101", (6, 6, 30))])
def test_a_shipped_embodiment_survives_storage(name, sizes):
    found = embodiment.load(name)
    assert (found.state_dim, found.action_dim, found.rate_hz) == sizes and found.drives_robots
    assert msgspec.json.decode(msgspec.json.encode(found), type=Embodiment) == found


def test_a_file_changes_a_shipped_embodiment(tmp_path):
    text = '\ufeffbase = "so101"\r\ncameras = ["top"]\r\n[hints]\r\ngrasp = "at {x} {y}"\r\n'
    (path := tmp_path / "mine.toml").write_bytes(text.encode())
    found = embodiment.load(path)
    assert (found.cameras, found.aliases, found.hints.grasp) == (("top",), {}, "at {x} {y}")
    assert found.action == embodiment.load("so101").action


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('cameras = ["top"]\nrate_hz = 10', "must say its state and action"),
        ('base = "doid"', "Did you mean `droid`"),
        ('base = "droid"\nrate = 10', "Did you mean `rate_hz`"),
        ('base = "droid"\nrate_hz = nan', "rate_hz"),
        ('base = "droid"\ncameras = ["a", "a"]', "two cameras have one name"),
        ('base = "droid"\ncameras = ["../a"]', "cameras"),
        ('base = "droid"\naliases = { top = "side" }', "alias `top`"),
        ('base = "droid"\naction = [{ kind = "gripper" }, { kind = "gripper" }]', "the `arm` that it belongs to"),
        ('base = "droid"\naction = [{ kind = "wheel" }]', "wheel"),
        ('base = "droid"\naction = [{ kind = "gripper", open = 1 }]', "must differ"),
        ('base = "droid"\naction = [{ kind = "pose", mode = "velocity" }]', "rotvec"),
        ('base = "droid"\naction = [{ kind = "pose", angle_unit = "deg" }]', "has no angles"),
        ('base = "droid"\naction = [{ kind = "joints", count = 3, scale = [1, 2] }]', "each of the 3 joints"),
        ('base = "droid"\nhints = { grasp = "at {x}" }', "hints.grasp"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, cause, tmp_path):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        embodiment.load(path)


def test_an_observation_takes_named_images_or_the_two_views():
    short = Observation(IMAGE, wrist_view=IMAGE + 1, state=range(8))
    assert list(short.images) == ["agent_view", "wrist_view"] and short.wrist_view[0, 0, 0] == 1
    assert Observation(images={"top": IMAGE}, state=[1, 2]).state.dtype == np.float32
    for arguments in ({"images": {}}, {"images": {"top": IMAGE}, "agent_view": IMAGE}, {"images": [IMAGE]}):
        with pytest.raises(InputError, match="an observation"):
            Observation(state=[1], **arguments)
    with pytest.raises(InputError, match="state"):
        Observation(images={"top": IMAGE})


def test_a_robot_must_measure_what_it_tracks_and_its_hand_comes_from_kinematics():
    with pytest.raises(InputError, match="lacks 2 joints"):
        Body(target=(Joints(count=2),))
    with pytest.raises(InputError, match="standard forms"):
        Body(target=(Pose(unit="mm"),))
    elbow = Chain(((0, 0.1, 0, 0), (0.3, 0, 0, 0)), tool=(0.2, 0, 0, 0, 0, 0, 1))
    state = (Numbers(count=1), Joints(count=2, unit="deg"), Gripper(open=100, closed=0))
    body = Body(state=state, target=(Joints(count=2), Gripper()), kinematics={"": elbow})
    np.testing.assert_allclose(body.hand(np.array([7, 90, -90, 20.0])), [0.2, 0.3, 0.1, 0, 0, 0, 1, 0.8], atol=1e-6)
