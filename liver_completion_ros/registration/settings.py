"""The constants of the search, the fit and the verdict. A bundle stores those that it was calibrated with.

Lengths are in mm. Evidence is in nats. A spectrum pairs correlation lengths with variances.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from liver_completion_ros.errors import InputError
from liver_completion_ros.patient.bundle import Bundle

METHODS = ("best", "paper", "no-completion")
SOLVERS = ("builtin", "pygoicp")
Spectrum = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class RegistrationOptions:
    """What the user chooses."""

    method: str = "best"
    solver: str = "builtin"
    max_error_bound_mm: float = 40.0
    deadline_s: float | None = None  # for Go-ICP. Without one it has a work budget, and results repeat
    allow_unvalidated: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name, value, choices in (("method", self.method, METHODS), ("solver", self.solver, SOLVERS)):
            if value not in choices:
                raise InputError(f"{name} {value!r}: choose from {', '.join(choices)}")
        if not self.max_error_bound_mm > 0:
            raise InputError(f"max_error_bound_mm {self.max_error_bound_mm}: must be above zero")


class SearchSettings(NamedTuple):
    uses_network: bool = True
    go_icp_points: int = 128
    go_icp_budget: int = 1_000_000
    starts: int = 36  # the poses that the sweep hands on
    # The sweep is repeated on the liver's front, for the scan mirrored and at these scales.
    other_starts: int = 6
    other_scales: tuple[float, ...] = (0.82, 1.21)
    see_through: tuple[float, float] = (0.12, 100.0)  # the share that a rough fit may have, and the cost of all of it
    lead_growth: float = 1.3  # A plain lead grows by this much or more with the finest fit's points, as a rule.
    distant_mm: float = 20.0  # two fits this far apart, on average over the volume, are different poses


class Level(NamedTuple):
    """How many hypotheses, points and unknowns a round of fits takes, and for how long."""

    near: int  # hypotheses near the best
    distant: int  # and far from it
    behind: float  # how far behind the best of its kind one may be
    points: int
    modes: int
    smooth_shapes: int
    blotches: int
    edge_shapes: int  # with none, it uses no rays
    least_iterations: int
    most_iterations: int
    wary_mm: float  # the first steps allow this much noise, for a point that seems an outlier may only be misplaced
    relief_shapes: int = 0  # if not as many as the smooth ones
    plain: float = 0.0  # Distant and mirrored poses that come this far behind the best get less work.


class Levels(NamedTuple):
    coarse: Level = Level(0, 0, 0.0, 72, 12, 6, 0, 0, 4, 4, 4.0)  # for every hypothesis
    middle: Level = Level(4, 12, 60.0, 110, 20, 10, 0, 0, 4, 8, 2.0, plain=50.0)
    fine: Level = Level(2, 2, 12.0, 300, 80, 24, 72, 16, 5, 14, 1.2, plain=80.0)
    subsamples: int = 3  # of a dense scan
    least_explained: float = 0.15  # A rough fit that explains less of its points is judged on one subsample.
    outline_rays: int = 32
    free_rays: int = 40


class Noise(NamedTuple):
    least_mm: float = 0.45  # the modes and the mesh cannot follow a surface closer than this
    tails: float = 8.0  # Student's degrees of freedom
    outlier_density: float = 0.08 / 80  # per mm: some 8% of the points, anywhere within 40 mm of the surface


class Grade(NamedTuple):
    """The usual size of a kind of camera's errors."""

    smear: float  # as a share of the liver blurred over about 8 mm
    offset_mm: float  # along the normals
    bias_mm: float  # along the rays
    smooth_mm: float
    blotch_mm: float
    edge_mm: float  # of the outline
    border_mm: float  # of the points at the scan's border
    share: float  # of all cameras


class CameraPrior(NamedTuple):
    grades: tuple[Grade, ...] = (
        Grade(0.1, 0.2, 0.5, 0.5, 0.2, 1.2, 0.1, 0.6),
        Grade(0.25, 0.6, 1.0, 1.3, 0.6, 2.5, 0.3, 0.37),
        Grade(0.3, 2.0, 2.2, 2.6, 1.4, 2.5, 1.8, 0.03),
    )
    # For smooth errors, blotches, edges and borders: as how many observations the usual size counts, and its most.
    weights: tuple[float, ...] = (10.0, 4.0, 4.0, 4.0)
    most: tuple[float, ...] = (1.35, 1.5, 1.5, 1.5)
    blotch_tails: float = 2.5
    smear_tails: float = 4.0
    spectrum: Spectrum = ((20.0, 0.5), (50.0, 0.5))
    edge_spectrum: Spectrum = ((25.0, 0.7), (1000.0, 0.8))


class ShapePrior(NamedTuple):
    broad_modes: int = 20  # They have a scale apart from the rest, so that a dent does not pass for a large bend.
    weights: tuple[float, ...] = (6.0, 3.0)  # of the broad modes and the rest, as for the camera
    most: tuple[float, ...] = (2.5, 3.0)
    relief_spectrum: Spectrum = ((22.0, 0.3), (55.0, 0.7))
    relief_weight: float = 10.0
    most_relief: float = 3.0
    least_volume_ratio: float = 0.1  # A fit that crushes tissue further is made again with stiffer tissue.
    network_error: tuple[float, float] = (0.035, 1.8)  # of the network's pose at the scan: rad and mm


class DentPrior(NamedTuple):
    least_mm: float = 4.0
    depth_mm: float = 9.0  # a standard deviation
    cost: float = 6.0  # for there being one, at that place and of that size


class CoverEdge(NamedTuple):
    """The lines along which a cover may end."""

    directions: int = 16
    places: int = 9
    least_share: float = 0.12  # of the points, on either side
    widths_mm: tuple[float, ...] = (6.0, 13.0)  # of the logistic curve by which it thins out
    cost: float = 4.0  # for being the best of them: only some fifty differ much
    spread: float = 3.0  # the factor on its variance in the bounds: on the liver's correspondences it moves too little


class Explanation(NamedTuple):
    """A prior on what was scanned. A pair is a mean and a standard deviation."""

    scale: tuple[float, float] = (0.0, 0.012)  # of the scan's size, less one
    scale_tails: float = 4.0
    cover_mm: tuple[float, float] = (0.0, 0.0)  # the thickness of what lies on the liver
    relief_mm: tuple[float, float] = (0.0, 0.0)  # how far the surface departs from the liver's, smoothly
    bumps_mm: float = 0.0  # and in detail
    deformation: float = 1.0  # in units of the simulations' usual size


class Explanations(NamedTuple):
    liver: Explanation = Explanation()
    smaller: Explanation = Explanation(scale=(-0.18, 0.05))
    larger: Explanation = Explanation(scale=(0.21, 0.06))
    draped: Explanation = Explanation(cover_mm=(9.0, 2.5))
    fat: Explanation = Explanation(cover_mm=(6.0, 2.0), relief_mm=(0.0, 6.0))
    partly_covered: Explanation = Explanation(relief_mm=(12.0, 3.0))  # beyond a `CoverEdge`
    reshaped: Explanation = Explanation(
        scale=(0.0, 0.08), scale_tails=1e6, relief_mm=(0.0, 7.0), bumps_mm=0.7, deformation=2.0
    )


class NullModel(NamedTuple):
    spectrum: Spectrum = ((12.0, 0.05), (25.0, 0.35), (50.0, 0.6))
    quadric_cost: float = 20.0  # for nine numbers, each found to about a tenth of its range
    outline_cost: float = 2.3  # for each ray of a smooth outline, which its neighbours place to about 2.5 mm


class VerdictSettings(NamedTuple):
    least_points: int = 100
    least_visible_share: float = 0.1  # Nothing smaller is simulated, so nothing is known of its errors.
    # The log odds of the bare liver against each rival, before a scan is seen. Another pose or a mirror image would be
    # far off, so the scan must rule it out. A cover or a scale is allowed for in the bounds until the scan proves it.
    elsewhere_odds: float = -8.0
    mirrored_odds: float = -8.0
    covered_odds: float = 4.0
    scale_odds: tuple[float, float] = (1.0, -0.5)  # against smaller, and larger: a fit finds every scan about 2% small
    # Of `Evidence.score`, by logistic regression on simulated scans of four livers and of other people's.
    weights: tuple[float, ...] = (-3.6, 0.21, 1.34, 2.5, -1.63, -2.3, -45.0)
    free_deformation: float = 1.3  # More counts against the scan, for any liver can be bent to fit.
    see_through: tuple[float, float] = (0.02, 0.12)  # the range in which that share counts
    # What is assumed where the frame shows nothing behind the liver, and where the network has no say.
    usual_see_through: float = 0.035
    usual_off_network_mm: float = 6.0
    disguise: float = 4.0  # how far under the threshold a scan may score, and be named mirrored, scaled or covered
    largest_scale: float = 1.5  # that is named as a fault of the camera
    negatives_passed: float = 0.01  # by a bundle's threshold, unless that would be under the lowest
    lowest_threshold: float = 1.1


class BoundSettings(NamedTuple):
    model_error_mm: float = 1.3  # along each axis: what no number of points can average away
    per_residual: float = 0.4  # and this much of the scan's RMS distance from the fit
    per_deformation: float = 0.9  # and this much of the liver's mean deformation, as fat can pass for one
    temper: float = 3.0  # Evidence counts points as independent, and so overstates its case.
    most_mean_mm: float = 20.0


class Motion(NamedTuple):
    """Of the liver in the clouds' frame, as standard deviations in rad and mm."""

    drift: tuple[float, float]  # after one second
    damping: tuple[float, float]  # from one fit to the next, where the view leaves it open


class Drift(NamedTuple):
    """How much may change unseen."""

    with_tf: Motion = Motion((0.005, 3.0), (0.003, 0.5))
    hand_held: Motion = Motion((0.05, 6.0), (0.01, 1.0))
    mapped: tuple[float, float] = (0.02, 4.0)  # of a hand-held camera's map, whose frames are joined up by ICP
    shape: float = 0.2  # after one second, in units of the simulations' usual size
    most_shape: float = 0.7  # after any time
    shape_per_mm: float = 1.0  # and at once, for each mm by which the surface in view has just bent
    shared_s: float = 0.5  # in which a view is taken into what is recalled


class Tracking(NamedTuple):
    """The priors are those of the change since a registration. They start near none, and may grow far."""

    sites: int = 1200  # over the whole surface
    level: Level = Level(0, 0, 0.0, 1200, 80, 20, 0, 0, 2, 5, 0.0, 64)
    noise: Noise = Noise(least_mm=0.08)
    # A camera that has stayed where it was makes the same errors again. One that has moved, by this share of its
    # range, makes new ones.
    camera: CameraPrior = CameraPrior((Grade(1e-3, 0.02, 0.02, 0.1, *[1.0] * 4),), (1.0,) * 4, (20.0, 1.0, 1.0, 1.0))
    moved_camera: CameraPrior = CameraPrior(
        (Grade(1e-3, 0.02, 0.3, 0.4, *[1.0] * 4),), (8.0,) * 4, (5.0, 1.0, 1.0, 1.0)
    )
    moved_share: float = 0.15
    shape: ShapePrior = ShapePrior(
        relief_spectrum=((12.0, 0.1), (22.0, 0.3), (55.0, 0.6)),
        weights=(1.0, 1.0),
        most=(150.0, 150.0),
        relief_weight=1.0,
        most_relief=8.0,
    )
    dent: DentPrior = DentPrior(least_mm=2.0, depth_mm=3.0)  # Its depth is that of the change in one fit.
    most_dents: int = 2
    drift: Drift = Drift()
    change: Explanation = Explanation(scale=(0.0, 1e-4), deformation=0.03)
    rigid: Explanation = Explanation(scale=(0.0, 1e-4), deformation=1e-4)
    cover: Explanation = Explanation(scale=(0.0, 1e-4), cover_mm=(0.0, 4.0), relief_mm=(0.0, 1.0), deformation=0.03)
    still_mm: float = 1.0  # The damping loosens in proportion for a surface that has moved further.
    momentum: float = 0.8  # the share of the last frame's motion that is expected again
    stopped_share: float = 0.6  # unless the frame is this much nearer to the last one
    gate_mm: float = 5.0  # how far from its site a point may be
    wide_gates_mm: tuple[float, ...] = (15.0, 15.0, 10.0, 8.0)
    out_of_reach: float = 0.2  # With this share of the sites seen through, only the wide gates can find the liver.
    settled_mm: float = 1.2  # Sites that were further off are looked at again after the fit.
    continues_mm: float = 2.5  # A new site is on the liver if it is this near to where its neighbours put it.
    least_sites: int = 18
    wide_view_share: float = 0.15  # of the surface: a view that is enough to find the liver again near its last pose
    least_visible_afresh: float = 0.6
    longest_blind_s: float = 1.5  # after which a close-up with no tf needs a search
    least_misfit_mm: float = 0.5  # that is worth a question
    most_bend_afresh_mm: float = 0.7  # of the surface, in a fit that does not carry on from the last frame
    rigid_mm: float = 0.3  # With less deformation and misfit than this, no cover is tried.
    least_cover_mm: float = 1.5
    cover_odds: float = 15.0  # With less of a lead, or less of a mean thickness, it may be a lifted lobe or a camera's
    proven_cover_mm: float = 2.2  # error, and is left to the bounds.
    temper: float = 15.0  # as for the bounds
    per_cover: float = 2.5  # the factor on a possible cover's variance
    stale_mm: float = 2.0  # After this much deformation, a new registration is wanted.
    least_gain: float = 1.06  # And once this much more of the surface has been seen.
    least_narrower: float = 1.2  # One whose bounds are this much narrower is taken in any case.
    uncertainty: float = 1.5  # the factor on the standard deviations of what the frames measure
    per_misfit: float = 2.0  # Inside, tissue moves several times what a fit leaves unexplained.
    per_bend: float = 0.5  # Out of sight it may have moved by this much of all the deformation that was followed.
    curl: float = 1e-3  # with no tf: rad for each mm of warp and each mm that the map reaches from the view
    least_warp_mm: float = 0.5  # A camera's warp is taken to be its usual misfit, or at least this.
    blend: float = 0.85  # what is left of the step to a new registration after each frame
    most_blend_mm: float = 1.2  # in one frame


class Placement(NamedTuple):
    """Standard deviations: of a frame's pose about what tf or the last motion says, and of the warp of its surface."""

    turn_rad: float
    shift_mm: float
    warp_mm: float


class Mapping(NamedTuple):
    cell_mm: float = 2.5
    most_points: int = 30_000
    oldest_s: float = 30.0
    gate_mm: float = 4.0  # along a ray: a mapped point that is further from the frame's surface is not on it
    most_weight: float = 20.0  # in frames, so that the map follows a surface that moves slowly
    least_weight: float = 3.0  # A point that was seen less often is not kept once it is out of view.
    coarsest: float = 4.0  # What is seen with this many times the near part's error is not added.
    least_overlap: float = 0.3  # of a hand-held camera's frame, with the map
    most_contradicted: float = 0.4  # of the map in view, beyond which the scene has changed
    least_gain: float = 1.15  # A map that is not this much larger than the frame leaves the search to the frame.
    wide_view_mm2: float = 30_000.0  # And so does any map, to a frame that is this large.
    # A frame's errors are smooth, so that it counts as this many independent points of this noise.
    independent_points: float = 40.0
    noise_mm: float = 0.6
    with_tf: Placement = Placement(0.005, 1.5, 1.0)
    hand_held: Placement = Placement(0.02, 2.0, 0.25)
    most_slide_mm: float = 8.0  # the uncertainty at which a hand-held camera's map starts anew


class Probing(NamedTuple):
    most_points: int = 240  # on surfaces, that are fitted
    wary_mm: tuple[float, ...] = (8.0, 5.0, 3.0, 2.0, 1.0, 0.0, 0.0)  # the further noise that each round allows them
    shared: float = 0.4  # of their noise: a tool's calibration, which no number of points averages away
    outlier_chi2: tuple[float, float] = (9.0, 11.3)  # on a surface, and of a landmark: 0.3% and 1% of good ones
    wrong_share: float = 0.1
    anywhere_mm: float = 150.0  # the side of the cube that a wrong point lies in
    # Of the model's error, this share of the variance differs from place to place, over this length.
    local_share: float = 0.85
    local_length_mm: float = 35.0
    centres: int = 24
    # Along each axis: how far from a landmark a right fit places it, and a fit of another liver.
    fit_error_mm: float = 4.5
    other_liver_mm: float = 14.0
    # With no camera:
    deformations: tuple[float, ...] = (0.8, 1.8)  # that the evidence chooses from, in units of the usual size
    model_error_mm: float = 2.8
    odds: tuple[float, float, float] = (-3.0, 2.0, 0.0)  # against the mirror image, a scale and another liver
    camera_points: int = 40  # of a view that did not register, and their noise
    scan_noise_mm: float = 2.0
    # Live, a point's noise grows by this much of the deformation since it was taken, and if tracking was broken.
    per_deformation: float = 0.3
    untracked_mm: float = 2.5


class Confirmation(NamedTuple):
    """Of a minute's searches one would pass by chance, so their leads over each rival are added up."""

    first: float = -1.1  # the sum against another liver, before any search
    most_against: float = 6.0  # A refusal counts only so much, and a sum keeps within limits, so that it can recover.
    most: float = 12.0
    outgrown: float = 4.0  # A sum against the liver shrinks with this power of the share of it that is seen.


class Settings(NamedTuple):
    search: SearchSettings = SearchSettings()
    levels: Levels = Levels()
    noise: Noise = Noise()
    camera: CameraPrior = CameraPrior()
    shape: ShapePrior = ShapePrior()
    dent: DentPrior = DentPrior()
    cover_edge: CoverEdge = CoverEdge()
    explanations: Explanations = Explanations()
    null_model: NullModel = NullModel()
    verdict: VerdictSettings = VerdictSettings()
    bounds: BoundSettings = BoundSettings()
    probing: Probing = Probing()
    mapping: Mapping = Mapping()
    tracking: Tracking = Tracking()
    confirmation: Confirmation = Confirmation()


class Calibration(NamedTuple):
    """What one patient's held-out simulations set, and the settings for which it holds."""

    least_score: float = 0.0
    bound_scale: float = 1.0  # takes the fit's own standard deviations to honest ones
    settings: Settings = Settings()
    network_trust: float = 1.0  # under one for a network that is usually far off, so that its dissent counts less
    tracking_scale: float = 1.0  # a further factor on the bounds while tracking


def stored_calibration(bundle: Bundle) -> Calibration | None:
    """None if it lacks one of today's settings, and so needs an upgrade."""
    try:
        return from_json(bundle.calibration, Calibration())
    except KeyError:
        return None


def usable_calibration(bundle: Bundle, allow_unvalidated: bool) -> Calibration:
    """Every way to a pose passes here."""
    if (calibration := stored_calibration(bundle)) is None:
        raise InputError("the bundle is from an earlier version: run `liver-completion upgrade OLD --out NEW`")
    if not bundle.validation["passed"] and not allow_unvalidated:
        raise InputError(
            f"the bundle failed its own validation ({bundle.validation['reason']}); "
            "for a test without a patient, give --allow-unvalidated, or allow_unvalidated:=true"
        )
    return calibration


def to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: to_json(each) for name, each in value._asdict().items()}
    return [to_json(each) for each in value] if isinstance(value, tuple) else value


def from_json(content: Any, like: Any) -> Any:
    """The inverse of `to_json`, with the types of `like`."""
    if hasattr(like, "_asdict"):
        return type(like)(*(from_json(content[name], each) for name, each in like._asdict().items()))
    return tuple(from_json(each, like[0]) for each in content) if isinstance(like, tuple) else type(like)(content)
