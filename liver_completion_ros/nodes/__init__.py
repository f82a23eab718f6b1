"""The two ROS 2 nodes."""
