"""What someone who reads a recording's report can do about each `reason_code`."""

_SHOW_MORE = "Move the camera back or sweep it, to take in the liver's lower edge and the notch."
_PLAN = "The patient's report maps the views that register well."
_ADVICE = {
    "no_data": "Check that the camera sees the liver, that the cloud is in metres, and that the crop keeps it.",
    "too_small": f"{_SHOW_MORE} {_PLAN}",
    "ambiguous": f"{_SHOW_MORE} {_PLAN}",
    "wide_bound": f"Show more of the liver, above all near the targets. {_PLAN}",
    "not_a_liver": "See in the picture what was taken for liver. If it is something else, crop closer with the box or "
    f"a mask. If it is the liver, show more of it. {_PLAN}",
    "another_liver": f"Check that the bundle is this patient's. {_SHOW_MORE}",
    "unconfirmed": "Hold the view for a few more searches, or show more of the liver.",
    "mirrored": "Check that no axis of the camera is flipped, and run `liver-completion inspect` on the bundle.",
    "scale": "Check the camera's depth scale and calibration, on an object of known size.",
    "covered": "Lift the drape, gauze or fat off the liver.",
    "out_of_view": "Aim the camera at the liver again, and clear hands and instruments from the view.",
    "moved": "Keep the liver in view and still, until the next search finds it.",
    "probe": "Check the probe points' names, frame and unit. Clear them, and take them again.",
    "failed": "Try another view.",
    "searching": "Keep the liver in view until a search ends.",
    "frozen": "Release the pose, so that it is checked against the camera again.",
}
_BY_STATE = {
    "dropped": "Check the driver or the recording: these messages could not be used.",
    "searching": _SHOW_MORE,
    "lost": "Keep the liver in view until the next search finds it.",
}


def advice_for(state: str, code: str) -> str:
    """Empty where all is well."""
    return _ADVICE.get(code) or _BY_STATE.get(state, "")
