"""The replay's report, fed with recordings whose course is known."""

import gc
import html
import json
import re
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from browser import open_in_browser

from liver_completion_ros.geometry.transforms import apply, rigid
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.reports.history import Envelope, EvenSample
from liver_completion_ros.reports.map_growth import MapGrowth
from liver_completion_ros.reports.overlay import Sight
from liver_completion_ros.reports.replay import Record, ReplayReport
from liver_completion_ros.simulation.scenes import SyntheticScene

MARKUP = "</script><img src=x onerror='document.title=`ran`'>\"{{ 7 * 7 }}"
PERIOD_NS = 500_000_000
NO_POSE = {
    "s": ("searching", "the best fit covers 7% of the liver's surface", "too_small"),
    "c": ("lost", "the scan lies above the liver's surface", "covered"),
    "m": ("lost", "the liver has moved", "moved"),
    "d": ("dropped", f"the cloud has no field {MARKUP}", ""),
}


def record(number, letter, T=None):
    """With a "t" it tracks one target, which moves 1 mm a cloud along x. Its bound grows by 0.1 mm a cloud."""
    if letter != "t":
        state, reason, code = NO_POSE[letter]
        return Record(number * PERIOD_NS, None, state, reason, code=code)
    targets, T = np.array([[number, 0, 350, 3 + number / 10]]), np.eye(4) if T is None else T
    return Record(number * PERIOD_NS, None, "tracking", "following the liver", {"misfit_mm": 1.0}, T, targets, "ok")


def report_of(bundle, course):
    report = ReplayReport(bundle, {}, ["tumour"])
    for number, letter in enumerate(course):
        report.add(record(number, letter))
    return report.html()


def plots_in(page):
    return [json.loads(each) for each in re.findall(r"data-figure='(\{.*?)'", page)]


def swept(bundle):
    """A narrow view passes over the liver, which is then found, covered and found again."""
    scene, prior = SyntheticScene(bundle.anatomy, 160, 120, 300.0, organs=True), Prior.from_arrays(bundle.prior)
    report = ReplayReport(bundle, {"fixed_frame": MARKUP}, [MARKUP])
    for number, letter in enumerate("s" * 9 + "ttdtcctt"):
        shot = scene.frame(drape_mm=10.0 if letter == "c" else None)
        points, T = 1000 * shot.xyz_m.reshape(-1, 3).astype(float), shot.T_camera_preop
        each, liver = record(number, letter, T), points[shot.liver_mask.ravel()]
        seen = liver[liver[:, 0] < 25 * number - 70]
        estimate = Estimate(prior, T, np.zeros(4), np.eye(10), np.zeros(3)) if letter in "st" else None
        targets = (MARKUP,), each.targets[:, :3], each.targets[:, 3]
        sight = partial(Sight, each.state, each.reason, points, None, np.zeros(3), None, seen, estimate, letter == "t")
        report.add(each, partial(sight, *targets), seen.copy)
    return report.html()


PROBE = """
const slider = document.getElementById("slider"), shown = () => all(".slide").filter(each => each.offsetWidth);
const note = () => shown().map(each => [each.naturalWidth, document.getElementById("caption").textContent]);
const notes = [note()];
slider.value = 6.6, slider.dispatchEvent(new Event("input")), notes.push(note());
slider.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft"})), notes.push(note());
return {notes, maps: all(".map").map(each => each.innerText), names: all("h3").map(each => each.textContent),
  changes: all(".change").map(each => [each.innerText, each.querySelector("img").naturalWidth]),
  curves: all("div.plot").map(plot => plot.querySelectorAll(".scatterlayer .trace").length)};
"""


@pytest.fixture(scope="module")
def page(demo_bundle):
    return swept(demo_bundle)


@pytest.mark.parametrize("width", [1200, 360])
def test_the_report_works_in_a_real_browser(page, tmp_path, width):
    seen = open_in_browser(page, tmp_path, width, PROBE)
    assert seen["title"] == "Liver replay" and seen["text"].startswith("5 of 17 clouds got a pose")
    assert "The first pose came after 4.5 s, and was lost once." in seen["text"]
    assert "9 clouds, searching, first at 0.0 s: The best fit covers 7%" in seen["text"]
    assert MARKUP in seen["names"] and f"The cloud has no field {MARKUP}" in seen["text"]
    assert [(size, text.split(".")[1]) for ((size, text),) in seen["notes"]] == [
        (896, "00 s, cloud 0, searching"),
        (896, "50 s, cloud 13, lost"),
        (896, "00 s, cloud 12, tracking"),
    ]
    states = [re.search(r"s: (\w+)", text)[1] for text, _ in seen["changes"]]
    assert states == ["searching", "tracking", "dropped", "tracking", "lost", "tracking"]
    assert [("What to do" in text, size) for text, size in seen["changes"]] == [(s != "tracking", 896) for s in states]
    assert "drape" in seen["changes"][4][0]
    areas = [int(text.split()[-2]) for text in seen["maps"]]
    assert len(areas) >= 3 and areas == sorted(set(areas))
    assert seen["curves"] == [3, 1, 3, 1]  # The centre has no bound, and of the figures there is only the misfit.


def test_a_targets_path_and_bound_are_its_own_with_gaps_where_it_had_no_pose(demo_bundle):
    path, bound, *_ = plots_in(report_of(demo_bundle, "sttcct"))
    along_x, bounds = (dict(zip(plot["data"][0]["x"], plot["data"][0]["y"], strict=True)) for plot in (path, bound))
    assert along_x == {0: None, 0.5: 0, 1: 1, 1.5: None, 2: None, 2.5: 4}
    assert (bounds[0.5], bounds[2.5]) == (3.1, 3.5)
    assert re.findall(r"M([\d.]+),0H([\d.]+)", path["layout"]["shapes"][0]["path"]) == [
        ("0.0", "0.25"),
        ("1.25", "2.25"),
    ]


@pytest.mark.parametrize(
    ("course", "headline"), [("", "The recording holds no cloud"), ("s", "No cloud got"), ("dsss", "No cloud got")]
)
def test_with_no_pose_there_is_no_plot(demo_bundle, course, headline):
    page = report_of(demo_bundle, course)
    assert headline in page and not plots_in(page) and len(page) < 20_000


def test_it_opens_on_the_commonest_reason_and_says_what_it_leaves_out(demo_bundle):
    page = html.unescape(report_of(demo_bundle, "ss" + "tc" * 50))
    assert page.index("50 clouds, lost") < page.index("drape") < page.index("2 clouds, searching")
    assert "lost 50 times" in page and "ends without one" in page
    assert page.count('class="change ') + int(re.search(r"left out here: (\d+)", page)[1]) == 101


def test_reasons_that_alternate_do_not_crowd_out_the_changes_of_state(demo_bundle):
    headings = re.findall(r"s: (\w+), for (\d+)", report_of(demo_bundle, "t" + "cm" * 50 + "tc"))
    assert headings == [("tracking", "1"), ("lost", "1"), ("lost", "99"), ("tracking", "1"), ("lost", "1")]


def test_neither_memory_nor_pictures_nor_the_file_grow_with_the_recording(demo_bundle):
    def sight():
        asked.append(1)
        return Sight("tracking", points=np.ones((2000, 3)))

    costs, blank = [], np.zeros((2, 2, 3), np.uint8)
    for count in (1600, 6400):
        asked, report = [], ReplayReport(demo_bundle, {}, ["tumour"])
        tracemalloc.start()
        for number in range(count):
            report.add(record(number, "ttttttttttcd"[number % 12]), sight)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        with mock.patch("liver_completion_ros.reports.replay.draw_overlay", return_value=blank) as draw:
            page = report.html()
        costs.append([held, draw.call_count, len(page[: page.index("<details>")])])
        assert draw.call_count <= 65 and len(asked) < 0.4 * count + 40
    assert np.all(np.array(costs[1]) < 1.3 * np.array(costs[0]))


def test_the_map_is_asked_for_once_a_second_however_fast_the_camera(demo_bundle):
    report, asked = ReplayReport(demo_bundle, {}, ["tumour"]), []
    for number in range(100):
        report.add(replace(record(0, "s"), time_ns=number * 25_000_000), map_points=partial(asked.append, number))
    assert asked == [0, 40, 80]


@pytest.mark.parametrize("count", [1, 8, 9, 1000])
def test_what_is_kept_of_a_stream_spans_it_and_holds_its_peaks(count):
    values, sample, envelope = np.random.default_rng(0).normal(size=count), EvenSample(8), Envelope(8, 2)
    for number, value in enumerate(values):
        sample.offer(partial(int, number))
        envelope.add(np.array([number, value]))
    assert min(count, 5) <= len(sample.items) <= 8 and sample.items == [*range(0, count, [*sample.items, 1][1])]
    runs = [values[int(first) : int(last) + 1] for first, last in envelope.ranges[0]]
    assert sum(map(len, runs)) == count and envelope.ranges[1].tolist() == [[run.min(), run.max()] for run in runs]


def test_a_map_is_shown_only_if_it_grows_and_at_one_scale():
    rng, still, growing = np.random.default_rng(0), MapGrowth(), MapGrowth()
    for second, width_mm in enumerate(np.linspace(50, 200, 30)):
        T = rigid(np.eye(3), [3.0 * second, 0, 0])  # The camera moves, and the map with it.
        for growth, size in ((still, [100, 100, 1]), (growing, [width_mm, 100, 1])):
            growth.add(second, apply(T, rng.uniform(0, size, (6000, 3))))
    assert still.pictures() == []
    (first, small), *_, (last, large) = growing.pictures()
    assert (first.area_cm2, last.area_cm2) == pytest.approx((50, 200), rel=0.15)
    assert (large[..., 0] > 60).sum() / (small[..., 0] > 60).sum() == pytest.approx(4, rel=0.15)
