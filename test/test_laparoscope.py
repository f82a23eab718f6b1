"""Sweeps, close-ups and deformations through the real network and the real search, against simulated truth."""

import re
from itertools import islice

import numpy as np
import pytest

from liver_completion_ros.geometry.transforms import apply, mean_distance, rigid
from liver_completion_ros.live import tracker
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.guidance import guidance
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.recall import Recall
from liver_completion_ros.live.settings import LiveSettings, TrackingSettings
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.preparation.streams import calibrate_tracking
from liver_completion_ros.registration.calibration import is_wrong
from liver_completion_ros.registration.dents import Dent
from liver_completion_ros.registration.settings import Calibration
from liver_completion_ros.registration.verdict import Reason, Verdict
from liver_completion_ros.simulation import motions
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.streams import RATE_HZ, Laparoscope, Moment, laparoscope_path, whole_view

# So that it is the tracker that follows, and no later search.
NO_CHECKS = LiveSettings(tracking=TrackingSettings(check_period_s=60.0))


@pytest.fixture(scope="module")
def move(demo_body):
    return deform(demo_body, PAPER_LOADS, 0, "test", 0, 2.0).move


@pytest.fixture(scope="module")
def targets(demo_bundle):
    return demo_bundle.field.interior(60)


@pytest.fixture(scope="module")
def sweep(demo_body, move):
    return list(laparoscope_path("sweep", demo_body.surface, demo_body.anterior, move, np.random.default_rng(1)))


def play(player, moment, stamp_ns=None):
    return player.play_cloud(
        moment.stamp_ns if stamp_ns is None else stamp_ns, moment.xyz_m, moment.time_s, moment.T_fixed_camera
    )


def errors(pose, moment, targets):
    """Asserts that the pose is not wrong."""
    misses = pose.estimate.move(targets) - moment.move(targets)
    assert not is_wrong(np.linalg.norm(misses, axis=1), pose.estimate.error_bound_mm(targets))
    return misses


def scope(body, move, has_tf):
    liver = body.surface.with_vertices(move(body.surface.vertices))
    laparoscope = Laparoscope(liver, body.anterior, np.random.default_rng(1), has_tf)

    def moment(number, along, range_mm):
        shot, T = laparoscope.shot(number / RATE_HZ, along, 0.0, range_mm)
        return Moment.of(number / RATE_HZ, shot, move, T, True)

    return moment


def test_a_sweep_says_how_much_it_has_seen_and_then_gives_a_pose_that_no_frame_would(pipeline, sweep, targets):
    player, reasons, last = Player(pipeline, LiveSettings()), [], []
    for moment in sweep:
        pose = play(player, moment)
        reasons.append(player.follower.status.reason)
        misses = errors(pose, moment, targets) if pose else None
        last += [np.linalg.norm(misses, axis=1).mean()] if moment.is_scored and pose else []
    assert "% of the liver has been seen" in reasons[0]
    assert len(last) >= 0.9 * RATE_HZ and np.mean(last) < 6
    assert pose.figures["seen_share"] > 0.2 and pose.figures["seen_share"] * pose.figures["visible_share"] < 0.1
    assert play(Player(pipeline, LiveSettings()), sweep[-1]) is None


def test_a_small_view_is_named_whatever_it_was_refused_for(pipeline, sweep):
    player = Player(pipeline, LiveSettings())
    assert play(player, sweep[0]) is None
    player.follower._refusal = Verdict(Reason.SCALE, "check the calibration")
    assert re.search(r"check the calibration \(.*% of the liver has been seen", player.follower.status.reason)


def test_a_map_with_no_tf_leaves_its_drift_in_the_bounds_for_good(pipeline, demo_body, move):
    """A random walk's mean over T seconds has a third of the variance of its end."""
    moment, player, seconds = scope(demo_body, move, False)(0, 0.5, 170), Player(pipeline, NO_CHECKS), 3.0
    assert play(player, moment)
    search, variances = player.follower.last_search, []
    points = search.tick.frame.points
    survey = Survey(points, np.random.default_rng(0).uniform(0, seconds, len(points)))
    for has_tf in True, False:
        tick = search.tick._replace(has_tf=has_tf)
        followed = tracker.Tracker(pipeline.registrar, search.found, tick, survey, search.targets)
        for number in range(1, 40):
            assert not followed.follow(tick._replace(time_s=number / 10, has_tf=True), TrackingSettings())
        variances.append(followed.pose.estimate.covariance[3:6, 3:6].trace() / 3)
    calibration = pipeline.registrar.calibration
    drift_mm = calibration.tracking_scale * calibration.settings.tracking.drift.mapped[1]
    assert variances[1] - variances[0] == pytest.approx(drift_mm**2 * seconds / 3, rel=0.15)


def test_a_liver_that_is_only_in_the_map_gets_no_pose(pipeline, sweep):
    player = Player(pipeline, LiveSettings())
    player.search, search = lambda *_: None, player.search
    for moment in sweep[:45]:
        play(player, moment)
    player.search = search
    aside = moment.T_fixed_camera @ rigid(np.diag([1.0, -1, -1]), np.zeros(3))
    assert play(player, moment._replace(T_fixed_camera=aside, stamp_ns=moment.stamp_ns + 10**8)) is None
    assert player.follower.last_search.found.accepted and player.follower.status.code == "out_of_view"


def test_a_small_view_that_is_plain_says_where_to_look_next(pipeline, demo_bundle):
    points, normals = demo_bundle.anatomy.liver.sample(30_000, np.random.default_rng(0))
    front = points[normals @ demo_bundle.anatomy.anterior > 0.2]
    left_lobe, dome = front[front[:, 0] > 15], front[front[:, 0] < -25]  # The dome fits in many places.
    for part, way in (left_lobe, "towards the patient's right"), (dome, "sweep across it"):
        share, advice = guidance(pipeline.registrar, pipeline.register(part), Frame(0, part, part.mean(axis=0)))
        assert advice.endswith(way)
        assert share == pytest.approx(len(part) / len(points), abs=0.05)


def test_bounds_grow_in_a_close_up_and_shrink_when_the_rest_is_seen_again(pipeline, demo_body, move, targets):
    player, moment, poses, misses_mm = Player(pipeline, NO_CHECKS), scope(demo_body, move, True), [], []
    for number, range_mm in enumerate([*np.linspace(170, 50, 20), *[50] * 45, *np.linspace(50, 170, 20), *[170] * 5]):
        poses.append(pose := play(player, now := moment(number, 0.5, range_mm)))
        misses_mm.append(np.linalg.norm(errors(pose, now, targets), axis=1).mean())
    first, near, stayed, back = (poses[number].figures for number in (0, 20, 64, -1))
    assert stayed["seen_share"] * stayed["visible_share"] < 0.06
    assert first["mean_bound_mm"] < near["mean_bound_mm"] < stayed["mean_bound_mm"]
    assert misses_mm[0] < 6 and max(misses_mm) < first["mean_bound_mm"]
    assert back["mean_bound_mm"] < 0.95 * stayed["mean_bound_mm"]


def test_odd_stamps_widen_a_close_ups_bounds_and_switch_nothing_off(pipeline, demo_body, move):
    moment = scope(demo_body, move, True)
    moments, bounds_mm = (
        [moment(*each) for each in zip(range(30), [0.5] * 30, [*np.linspace(170, 55, 15), *[55] * 15], strict=True)],
        [],
    )
    for stamp_ns in None, 0:
        player = Player(pipeline, NO_CHECKS)
        bounds_mm.append([play(player, each, stamp_ns) for each in moments][-1].figures["mean_bound_mm"])
    assert bounds_mm[1] ** 2 > bounds_mm[0] ** 2 + 2


@pytest.mark.parametrize("along", [0.2, 0.35, 0.65, 0.8])
def test_a_hand_held_close_up_that_comes_back_elsewhere_gets_no_wrong_pose(pipeline, demo_body, move, targets, along):
    player, moment = Player(pipeline, NO_CHECKS), scope(demo_body, move, False)
    for number, range_mm in enumerate(np.linspace(170, 60, 15)):
        assert play(player, now := moment(number, 0.5, range_mm))
    player.search = lambda *_: None
    assert play(player, now._replace(xyz_m=now.xyz_m[:0], stamp_ns=now.stamp_ns + 10**7)) is None
    assert play(player, moment(18, 0.5, 60)) is not None
    for number in range(24, 28):
        if pose := play(player, now := moment(number, along, 60)):
            errors(pose, now, targets)


@pytest.mark.parametrize("has_tf", [False, True])
def test_a_close_up_whose_bounds_were_too_wide_resumes_only_with_tf(pipeline, demo_body, move, monkeypatch, has_tf):
    player, moment = Player(pipeline, NO_CHECKS), scope(demo_body, move, has_tf)
    for number, range_mm in enumerate(np.linspace(170, 60, 15)):
        assert play(player, moment(number, 0.5, range_mm))
    player.search = lambda *_: None
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "too_wide", lambda *_: Verdict(Reason.WIDE_BOUND, "too wide"))
        assert play(player, moment(15, 0.5, 60)) is None
    assert (play(player, moment(16, 0.5, 60)) is not None) == has_tf


def test_a_target_under_a_dent_follows_it_in_every_frame(pipeline, demo_body, move):
    rng = np.random.default_rng(0)
    motion = motions.press(demo_body, move, rng)
    at = np.linalg.norm(demo_body.surface.vertices - motion.grip, axis=1).argmin()
    under = motion.grip[None] - 15 * demo_body.surface.vertex_normals[at]
    player, misses = Player(pipeline, NO_CHECKS), []
    for moment in islice(whole_view(demo_body.surface, demo_body.anterior, motion, rng), 10, None):
        misses.append(errors(pose := play(player, moment), moment, under))
    assert mean_distance(apply(pose.T_scan_preop, under), moment.move(under)) > 15
    assert np.linalg.norm(misses[-1] - misses[0]) < 7
    assert np.linalg.norm(np.diff(misses, axis=0), axis=-1).max() < 3


def test_a_dent_whose_widths_cancel_at_its_centre_is_not_flat():
    ring, points = Dent(np.zeros(3), np.array([0.0, 0, 1]), np.array([0.0, -20, 20])), np.outer(range(40), [1.0, 0, 0])
    sunk_mm = (points - ring.undone(points))[:, 2]
    assert sunk_mm[0] == pytest.approx(0) and ring.deepest_mm == pytest.approx(sunk_mm.max(), rel=0.1)
    assert ring.deepest_mm > 5


def test_a_lifted_lobe_gets_no_wrong_pose_and_can_be_followed(pipeline, demo_body, move, targets):
    followed = 0
    for rng in map(np.random.default_rng, range(4)):
        motion = motions.pull(demo_body, move, rng, 40.0, 2.0)
        player, grip, misses = Player(pipeline, NO_CHECKS), motion.grip[None], []
        assert mean_distance(motion.shape(0)(grip), motion.shape(9)(grip)) == pytest.approx(40, abs=6)
        for moment in islice(whole_view(demo_body.surface, demo_body.anterior, motion, rng), 10, 48):
            if (pose := play(player, moment)) is None:
                assert player.follower.status.code in ("covered", "wide_bound")
                break
            errors(pose, moment, targets)
            misses.append(pose.estimate.move(grip) - moment.move(grip))
        else:
            followed += np.linalg.norm(misses[-1] - misses[0]) < 15
    assert followed  # On so smooth a liver the others lag, or pass for a cover.


def test_what_is_recalled_fades_as_a_kalman_filter_says_and_one_view_never_adds_up():
    rng = np.random.default_rng(0)
    rows, mean, drift = rng.normal(size=(20, 9)), rng.normal(size=9), rng.uniform(0.1, 1, 9)
    frame = Recall(rows.T @ rows, -rows.T @ rows @ mean)
    faded = frame.loosened(drift)
    np.testing.assert_allclose(
        np.linalg.inv(faded.information), np.linalg.inv(frame.information) + np.diag(drift**2), atol=1e-9
    )
    recall = faded
    for _ in range(200):
        recall = recall.renewed(frame, 0.2)
    np.testing.assert_allclose(recall.information, frame.information / 2, atol=1e-4)
    for each in faded, recall:
        np.testing.assert_allclose(np.linalg.solve(each.information, -each.slope), mean, atol=1e-5)


def test_the_bounds_while_tracking_are_scaled_to_what_streams_show(pipeline, demo_body, move):
    ratios = np.abs(np.random.default_rng(0).normal(size=(30, 8, 50)))
    ratios[3] = np.nan
    calibration, figures = calibrate_tracking(Calibration(), {"errors_mm": 5 * ratios, "bounds_mm": 5 + 0 * ratios})
    assert calibration.tracking_scale == pytest.approx(1.96, abs=0.06) and figures["posed"] == 29

    player = Player(pipeline, NO_CHECKS)
    usual = play(player, scope(demo_body, move, True)(0, 0.5, 170))
    own, following = pipeline.registrar.calibration, player.follower._tracker
    try:
        pipeline.registrar.calibration = own._replace(tracking_scale=1.5 * own.tracking_scale)
        following.refresh()
    finally:
        pipeline.registrar.calibration = own
    np.testing.assert_allclose(following.pose.estimate.covariance, 1.5**2 * usual.estimate.covariance)
