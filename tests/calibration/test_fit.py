"""The fit and its refusals, against a camera whose truth is known."""

import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support import marker_scene as scene
from twoam.calibration import Lens
from twoam.errors import InputError
from twoam_runtime.calibration import marker
from twoam_runtime.calibration.fit import Problem, plain_lens
from twoam_runtime.calibration.judge import calibrate

SIZE, TERMS = (scene.WIDTH, scene.HEIGHT), (scene.K1, scene.K2, scene.P1, scene.P2)
TRUE_LENS = Lens(size_px=SIZE, focal_px=tuple(scene.FOCAL), centre_px=tuple(scene.CENTRE), distortion=TERMS)
CORNERS = scene.MOUNT_M + scene.MOUNT.apply(0.036 * np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]))


def solve(hands, pixels, lens=TRUE_LENS):
    return calibrate(Problem(hands, pixels, lens or plain_lens(*SIZE), fits_lens=lens is None))


def corners_at(hands):
    return np.array([scene.pixels_of(hand[:3] + Rotation.from_quat(hand[3:]).apply(CORNERS)) for hand in hands])


def clicks_at(hands, rng, noise_px=1.0):
    return rng.normal(scene.pixels_of(hands[:, :3]), noise_px)[:, None]


def test_the_marker_prints_at_true_size_and_its_corners_are_found_without_bias(card, shots, tmp_path):
    inked = np.flatnonzero((card.ink == 0).any(axis=0))
    assert len(inked) / len(card.ink) * card.side_m == pytest.approx(0.072)
    marker.write(tmp_path / "marker.PDF")
    page_pt = re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", (tmp_path / "marker.PDF").read_bytes())[1]
    assert float(page_pt) / 72 * 0.0254 == pytest.approx(card.side_m)
    misses = np.array([marker.find(picture) for _, picture in shots]) - corners_at([hand for hand, _ in shots])
    assert abs(misses.mean(axis=(0, 1))).max() < 0.1 and misses.std() < 0.3
    assert marker.find(np.hstack([shots[0][1]] * 2)) is None


@pytest.mark.parametrize("seed", range(4))
def test_a_misclick_is_found_and_left_out(seed):
    rng = np.random.default_rng(seed)
    clicks = clicks_at(hands := scene.hand_poses(rng), rng)
    clicks[3 * seed] += [(20, -15), (-300, 100)][seed % 2]
    result = solve(hands, clicks)
    assert result.refusal is None and np.flatnonzero(~result.used).tolist() == [3 * seed]
    assert np.less(scene.misplacement(result.fit.camera), (0.01, 1)).all()


def test_each_pose_is_scored_by_a_fit_that_never_saw_it():
    rng = np.random.default_rng(0)
    clicks = clicks_at(hands := scene.hand_poses(rng), rng, noise_px=0)
    clicks[4] += (3, 0)
    result = solve(hands, clicks)
    assert result.used.all() and result.errors_px[4] == pytest.approx(3, abs=0.01)
    assert result.held_out_px > result.fitted_px


def turned_about_z(hands):
    turns = Rotation.from_rotvec(np.outer(np.linspace(-0.7, 0.7, len(hands)), [0, 0, 1])) * scene.DOWN
    return np.column_stack([hands[:, :3], turns.as_quat()])


def with_columns(hands, columns, values):
    hands[:, columns] = values
    return hands


DEGENERATE = {
    "there are 5 poses.*Add 3 more": lambda hands: hands[:5],
    "at one place": lambda hands: with_columns(hands, [0, 1, 2], [0.6, 0, 0.2]),
    "along one line": lambda hands: with_columns(hands, [0, 2], [0.6, 0.2]),
    "in one plane.*the base's z": lambda hands: with_columns(hands, [2], 0.2),
    "hardly turns.*two different axes": lambda hands: with_columns(hands, [3, 4, 5, 6], [1, 0, 0, 0]),
    "only about its own z.*another axis": turned_about_z,
}


@pytest.mark.parametrize("message", DEGENERATE)
def test_degenerate_poses_are_refused_with_what_to_add(message):
    hands = DEGENERATE[message](scene.hand_poses(np.random.default_rng(0)))
    with pytest.raises(InputError, match=message):
        solve(hands, corners_at(hands), lens=None)


def test_poses_that_agree_perfectly_and_leave_the_lens_open_are_refused():
    rng = np.random.default_rng(0)
    hands = with_columns(scene.hand_poses(rng), [0, 1, 2], rng.uniform([0.4, -0.08, 0.1], [0.6, 0.08, 0.26], (12, 3)))
    result = solve(hands, clicks_at(hands, rng, noise_px=0), lens=None)
    assert result.held_out_px < 0.5 and re.search("only to .* corners, or give the lens", result.refusal)


def test_a_camera_that_was_knocked_half_way_is_refused():
    pixels = corners_at(hands := scene.hand_poses(np.random.default_rng(0)))
    pixels[::3] += (25, 0)
    assert "may have moved" in solve(hands, pixels).refusal


def test_clicks_that_are_all_on_one_spot_are_refused():
    with pytest.raises(InputError, match="one place in every picture"):
        solve(scene.hand_poses(np.random.default_rng(0)), np.full((12, 1, 2), 100.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "count", "lens", "arm_m"),
    [
        ("marker", 12, None, 0),
        ("marker", 12, None, 0.0005),
        ("marker", 24, None, 0.0005),
        ("marker", 12, TRUE_LENS, 0.0005),
        ("clicks", 12, TRUE_LENS, 0.0005),
        ("clicks", 12, None, 0.0005),
        ("fine clicks", 40, None, 0),
    ],
)
def test_the_figures_in_the_manual(card, target, count, lens, arm_m):
    accepted = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        hands = scene.hand_poses(rng, count)
        if target == "marker":
            found = [marker.find(card.photograph(hand, rng)) for hand in hands]
            hands, pixels = hands[[f is not None for f in found]], np.array([f for f in found if f is not None])
        else:
            pixels = clicks_at(hands, rng, noise_px=1.0 if target == "clicks" else 0.5)
            pixels[seed] += (40, -25)
        hands[:, :3] += rng.normal(0, arm_m, (len(hands), 3))
        if (result := solve(hands, pixels, lens)).refusal is None:
            accepted.append([*scene.misplacement(result.fit.camera), result.held_out_px])
    worst_m, worst_deg, worst_px = np.max(accepted or [[0, 0, 0]], axis=0)
    case = f"{count} {target}, lens {'given' if lens else 'fitted'}, arm {1e3 * arm_m} mm"
    print(f"\n{case}: {len(accepted)} of 10 accepted, worst {1e3 * worst_m:.1f} mm {worst_deg:.2f}° {worst_px:.1f} px")
    assert worst_m < 0.01 and worst_deg < 1
    assert len(accepted) >= 8 or (count == 12 and lens is None and arm_m)  # These are told to add poses.
