"""Keeping simulated poses away from real robots."""

import os
import random
import socket
from functools import cache

from liver_completion_ros.errors import InputError
from liver_completion_ros.patient.bundle import demo_bundle_path

# The upper range of domains whose ports are clear of Linux's ephemeral ones. Robots mostly use 0 to 101.
_DOMAINS = range(215, 233)
PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"


@cache
def use_private_network() -> socket.socket:
    """From here on, this process and its children talk only on localhost, in a domain of their own.

    The domain is held by the socket that is returned, and so until the process ends.
    """
    claim = socket.socket(socket.AF_UNIX)
    os.environ["ROS_DOMAIN_ID"] = str(_claim_domain(claim))
    for name in "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "ROS_LOCALHOST_ONLY", PROFILE_VARIABLE:
        os.environ.pop(name, None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"  # which the profile's UDP transport would not obey
    else:
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
        profile = demo_bundle_path().parents[1] / "config/fastdds_large_clouds.xml"
        os.environ[PROFILE_VARIABLE] = str(profile)
    return claim


def _claim_domain(claim: socket.socket) -> int:
    for domain in random.sample(_DOMAINS, len(_DOMAINS)):
        if str(domain) != os.environ.get("ROS_DOMAIN_ID"):
            try:
                claim.bind(f"\0liver_completion_ros/domain/{domain}")
            except OSError:
                continue
            return domain
    raise InputError(f"{len(_DOMAINS)} demos, tests or benchmarks are running already: wait for one to end")
