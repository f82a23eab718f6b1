# Every parameter but `patient`, at its default. Copy this file, change what you need, and pass it as params_file:=.
# docs/ros.md explains them. Numbers can also be changed while the nodes run, with `ros2 param set`.
/**:
  ros__parameters:
    # Every node
    allow_unvalidated: false  # use a bundle that failed its own validation; never for a patient
    autostart: true  # false leaves the transitions to a lifecycle manager

    # completion_node: which points to use
    min_range_m: 0.02  # from the camera, whichever way it looks
    max_range_m: 1.5
    box_min_m: [-100.0, -100.0, -100.0]  # in fixed_frame, or else in the cloud's frame
    box_max_m: [100.0, 100.0, 100.0]
    viewpoint_m: [0.0, 0.0, 0.0]  # the camera's position, if it is not the origin of the cloud's frame
    max_points: 16000  # the patch is thinned to this
    outlier_neighbours: 3  # a point with fewer close neighbours is dropped
    use_mask: false  # keep only the pixels that are not zero on `mask`
    mask_max_age_s: 0.2  # how far a mask's stamp may be from its cloud's
    fixed_frame: ""  # for a camera that moves: the tf frame to work in
    max_wait_s: 0.5  # how long a message may wait for its mask, camera_info or tf

    # completion_node: the network
    device: auto  # auto, cpu or cuda
    completion_period_s: 0.5  # the least time between two completions
    mesh_period_s: 2.0  # the least time between two meshes; none is made without a subscriber

    # registration_node: the global search
    method: best  # best, paper or no-completion
    solver: builtin  # builtin or pygoicp
    deadline_s: 2.0  # how long Go-ICP may go on looking for a better pose
    max_error_bound_mm: 40.0  # a pose with a larger error bound is refused
    check_period_s: 2.0  # how often a tracked pose is checked against a global search
    liver_frame: liver_preop  # each instance needs its own

    # registration_node: targets and probe points
    targets: ""  # a point list in the CT's frame, in place of the bundle's landmarks
    probe_landmark_mm: 2.5  # standard deviations along each axis
    probe_structure_mm: 2.0
    probe_liver_mm: 1.5

    # registration_node: when tracking is lost
    cloud_timeout_s: 0.5  # no cloud for this long
    min_visible_share: 0.3  # less than this share of the known surface in view is not hidden
    max_see_through_share: 0.05  # the camera sees through this share of the registered surface
    max_misfit_mm: 2.0  # the surface departs this far from its fitted shape

# With igtl:=true. docs/slicer.md has more.
/**/igtl_node:
  ros__parameters:
    host: 127.0.0.1  # whoever can reach this address gets the patient's anatomy
    port: 18944
