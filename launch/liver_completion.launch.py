"""Both nodes, and optionally a bag, RViz and the link to Slicer. `ros2 launch --show-args` lists the arguments."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path, PurePosixPath

import yaml
from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction, RegisterEventHandler
from launch.event_handlers import OnShutdown
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchDescription

PACKAGE = "liver_completion_ros"
CONFIG = Path(get_package_share_directory(PACKAGE)) / "config"
EXIT_BAD_INPUT = 2
# As in messages/pointers.py. `ros2 launch` runs in ROS's own Python, which need not be able to import this package.
POINTERS = "liver/add_target", "liver/clicked_point", "liver/probe"
READ_AHEAD = 20  # messages. The player's default of 1,000 is 5 to 10 GB of clouds.

# Arguments that set the parameter of the same name. One that is left empty leaves it to the params file.
PARAMETERS = {
    "device": (str, "auto, cpu or cuda."),
    "method": (str, "best, paper or no-completion."),
    "solver": (str, "builtin or pygoicp."),
    "fixed_frame": (str, "The tf frame to work in, for a camera that moves."),
    "liver_frame": (str, "The liver's tf frame, in place of liver_preop."),
    "targets": (str, "A point list in the CT's frame, in place of the bundle's landmarks."),
    "allow_unvalidated": (bool, "Use a bundle that failed its own validation."),
    "use_sim_time": (bool, "Follow /clock. On by default with a bag."),
}


def generate_launch_description():
    def argument(name, default, description, choices=None):
        return DeclareLaunchArgument(name, default_value=default, description=description, choices=choices)

    return LaunchDescription(
        [
            argument("patient", None, "The bundle that `liver-completion prepare` made."),
            argument("points", "points", "The camera's PointCloud2 topic."),
            argument("depth", "", "The camera's depth Image topic, in place of points."),
            argument("camera_info", "", "Its CameraInfo topic, if that is not beside it."),
            argument("mask", "", "An Image topic that marks the pixels to keep."),
            argument("namespace", "", "The namespace of both nodes and of their liver/ topics."),
            argument("params_file", str(CONFIG / "liver_completion.yaml"), "The other parameters."),
            argument("nodes", "both", "Which node to start on this host.", ["both", "completion", "registration"]),
            argument("respawn", "false", "Start a node again if it dies."),
            argument("bag", "", "A rosbag2 to play in a loop."),
            argument("rviz", "false", "Open RViz with the scan, the completion, the anatomy and the status."),
            argument("rviz_frame", "", "RViz's fixed frame, if not fixed_frame or camera_depth_optical_frame."),
            argument("igtl", "false", "Serve the pose, the targets and the anatomy to 3D Slicer, over OpenIGTLink."),
            argument("igtl_host", "", "The address that igtl_node listens on, in place of 127.0.0.1."),
            argument("igtl_port", "", "Its port, in place of 18944."),
            *(argument(name, "", description) for name, (_, description) in PARAMETERS.items()),
            OpaqueFunction(function=processes),
        ]
    )


def processes(context):
    given = context.launch_configurations
    parameters = {"patient": given["patient"]} | ({"use_sim_time": True} if given["bag"] else {})
    for name, (kind, _) in PARAMETERS.items():
        if given[name]:
            parameters[name] = is_true(name, given[name]) if kind is bool else given[name]
    if given["igtl_host"]:
        parameters["host"] = given["igtl_host"]
    if given["igtl_port"]:
        parameters["port"] = whole_number("igtl_port", given["igtl_port"])
    # A camera has both clouds and depth images, and the other kind may have the name that the node listens to.
    unused = "points" if given["depth"] else "depth"
    remappings = [*inputs(given).items(), (unused, f"liver/unused/{unused}")]
    if given["mask"]:
        parameters["use_mask"] = True
    params_file, in_file = params_file_without(existing("params_file", given["params_file"]), parameters)
    typed = {name: ParameterValue(value, value_type=type(value)) for name, value in parameters.items()}
    common = {"namespace": given["namespace"] or None, "remappings": remappings}

    stages = [stage for stage in ("completion", "registration") if given["nodes"] in ("both", stage)]
    stages += ["igtl"] if is_true("igtl", given["igtl"]) else []
    actions = [RegisterEventHandler(OnShutdown(on_shutdown=lambda *_: params_file.close()))]
    actions += [
        Node(
            package=PACKAGE,
            executable=f"{stage}_node",
            name=f"{stage}_node",
            parameters=[params_file.name, typed],
            output="screen",
            respawn=is_true("respawn", given["respawn"]),
            respawn_delay=1.0,
            on_exit=end_on_bad_input,
            **common,
        )
        for stage in stages
    ]
    if given["bag"]:
        actions += playing(given, in_file)
    if is_true("rviz", given["rviz"]):
        frame = given["rviz_frame"] or given["fixed_frame"]
        arguments = ["-d", str(CONFIG / "liver_completion.rviz"), *(["-f", frame] if frame else [])]
        sim_time = {"use_sim_time": parameters.get("use_sim_time", False)}
        actions.append(Node(package="rviz2", executable="rviz2", arguments=arguments, parameters=[sim_time], **common))
    return actions


def inputs(given):
    """The topics of the camera and the segmenter."""
    if given["depth"] and given["points"] != "points":
        raise ValueError("give points or depth, not both")
    if not given["depth"]:
        return {"points": given["points"], "mask": given["mask"] or "mask"}
    info = given["camera_info"] or str(PurePosixPath(given["depth"]).with_name("camera_info"))
    return {"depth": given["depth"], "camera_info": info, "mask": given["mask"] or "mask"}


def params_file_without(path, names):
    """A temporary copy that lacks these parameters, and the values that the file gives to each parameter.

    rclpy ranks a file's sections by their names and their order, so an argument wins for certain only if none is left.
    """
    values = defaultdict(list)

    def strip(section):
        for key, content in section.value if isinstance(section, yaml.MappingNode) else []:
            if key.value == "ros__parameters" and isinstance(content, yaml.MappingNode):
                for name, value in content.value:
                    values[name.value] += [value.value] if isinstance(value, yaml.ScalarNode) else []
                content.value = [(name, value) for name, value in content.value if name.value not in names]
            else:
                strip(content)

    try:
        tree = yaml.compose(Path(path).read_bytes())  # Unlike loading, this keeps each value as it is spelt.
    except yaml.YAMLError as error:
        raise ValueError(f"params_file: {path} is not YAML: {' '.join(str(error).split())}") from None
    strip(tree)
    copy = tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=f"_{Path(path).name}")  # noqa: SIM115
    copy.write(yaml.serialize(tree) if tree else "{}")
    copy.flush()
    return copy, values


def playing(given, in_file):
    """Only the nodes' inputs are played, for a recording may hold the poses and the status of an earlier run."""

    def topic(name):
        return str(PurePosixPath("/", given["namespace"], name))

    topics, remap, actions = [*map(topic, [*inputs(given).values(), *POINTERS]), "/tf_static"], [], []
    if given["fixed_frame"] or given["rviz_frame"] or any(in_file["fixed_frame"]):
        topics.append("/tf")
        remap = ["--remap", f"/tf:={topic('liver/recorded_tf')}"]
        livers = [name for name in ("liver_preop", given["liver_frame"], *in_file["liver_frame"]) if name]
        actions.append(
            Node(package=PACKAGE, executable="recorded_tf", namespace=given["namespace"] or None, arguments=livers)
        )
    play = ["ros2", "bag", "play", existing("bag", given["bag"]), "--loop", "--clock"]
    play += ["--read-ahead-queue-size", str(READ_AHEAD), "--topics", *topics, *remap]
    profile = os.environ.get("FASTRTPS_DEFAULT_PROFILES_FILE", str(CONFIG / "fastdds_large_clouds.xml"))
    environment = {"FASTRTPS_DEFAULT_PROFILES_FILE": profile}
    return [*actions, ExecuteProcess(cmd=play, additional_env=environment, output="screen")]


def is_true(name, text):
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{name} must be true or false, not {text!r}")
    return text.lower() == "true"


def whole_number(name, text):
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def existing(name, text):
    """launch_ros only warns of a missing params file, and would go on without the user's settings."""
    path = Path(text).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{name}: {path} does not exist")
    return str(path)


def end_on_bad_input(event, context):
    """An exception, because after a Shutdown action `ros2 launch` would exit with 0."""
    if event.returncode == EXIT_BAD_INPUT and not context.is_shutdown:
        raise RuntimeError(f"{event.process_name} cannot use its bundle or its parameters: see its message above")
