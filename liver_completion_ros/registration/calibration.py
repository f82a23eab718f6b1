"""Sets the verdict's threshold and the bounds' scale from held-out simulations."""

from collections.abc import Sequence

import numpy as np

from liver_completion_ros.registration.settings import Calibration, Settings
from liver_completion_ros.registration.verdict import Evidence, Reason, judge

# The bounds promise 90%. They are calibrated to more, as a scan's targets tend to miss together.
PROMISED, COVERAGE = 0.9, 0.95
FAR_OFF_MM, OFF_MM = 20.0, 5.0


def is_wrong(errors_mm: np.ndarray, bounds_mm: np.ndarray | None) -> bool:
    """Far off; or off, with most targets outside their bounds; or a pose of what is no liver, whose errors are NaN."""
    most_miss = bounds_mm is not None and np.mean(errors_mm > bounds_mm) > 0.5
    return not errors_mm.mean() <= (OFF_MM if most_miss else FAR_OFF_MM)


def calibrate_verdict(true: Sequence[Evidence], negatives: Sequence[Evidence], settings: Settings) -> Calibration:
    """With a threshold that only a few of the negatives pass. One that another rival refuses asks for none."""
    own, off_mm = settings.verdict, np.median(np.nan_to_num([each.off_network_mm for each in true]))
    lowest = Calibration(own.lowest_threshold, 1.0, settings, float(1 / max(off_mm / own.usual_off_network_mm, 1)))
    passes = [judge(each, lowest, (0, 0), np.inf).code is Reason.OK for each in negatives]
    scores = np.where(passes, [each.score(lowest) for each in negatives], lowest.least_score)
    return lowest._replace(least_score=float(np.quantile([*scores, lowest.least_score], 1 - own.negatives_passed)))


def bound_scale(ratios: np.ndarray) -> float:
    """The least factor on the raw bounds that covers `COVERAGE` of these targets, and keeps the promise for new ones.

    `ratios` are errors over raw bounds, a row for each scan. This is split conformal prediction with the scan as the
    unit, since its targets err together. The raw bounds are never narrowed.
    """
    if not len(ratios):
        return 1.0
    level = np.clip(PROMISED * (len(ratios) + 1) / len(ratios), COVERAGE, 0.995)
    return max(float(np.quantile(ratios, level, method="higher")), 1.0)
