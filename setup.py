from pathlib import Path

from setuptools import find_packages, setup

PACKAGE = "liver_completion_ros"


def shared(folder):
    """A top-level folder's files, installed where ROS looks for them."""
    return f"share/{PACKAGE}/{folder}", sorted(str(path) for path in Path(folder).glob("*.*"))


setup(
    name=PACKAGE,
    version="0.1.0",
    description="Registers a patient's CT liver to a depth camera's partial view, and tracks it, in ROS 2.",
    maintainer="Livercompletionros maintainers",
    maintainer_email="maintainers@users.noreply.livercompletionros.example",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[PACKAGE, f"{PACKAGE}.*"]),
    package_data={"": ["py.typed", "templates/*"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        shared("config"),
        shared("launch"),
        shared("models"),
    ],
    # `make test-oldest` runs the tests on each of these lower bounds.
    install_requires=[
        "coverage>=7.6.1",  # Unused, but numba cannot be imported beside Ubuntu's older one.
        "ftfy>=6.2.0",
        "highdicom>=0.28.0",
        "Jinja2>=3.1.2",
        "joblib>=1.5.0",
        "libigl>=2.6.1",
        "mapbox-earcut>=1.0.2",
        "matplotlib>=3.8.0",
        "mcap>=1.3.0",
        "nibabel>=5.3.2",
        "numba>=0.61.0",
        "numpy>=1.26.4",
        "open3d>=0.19.0",
        "packaging>=24.2",  # Unused, but setuptools cannot build beside Ubuntu's older one.
        "pillow>=10.2.0",
        "plotly>=5.20.0",
        "psutil>=5.9.0",
        "pydicom>=3.0.1",
        "pyigtl>=0.3.4",
        "pynrrd>=1.1.1",
        "pypcd4>=1.4.3",
        "pyvista-miniply>=0.5.0",
        "PyYAML>=6.0",
        "rich>=13.7.1",
        "rosbags>=0.10.11",
        "safetensors>=0.4.3",
        "scikit-image>=0.22.0",
        "scipy>=1.11.4",
        "threadpoolctl>=3.5.0",
        "torch>=2.4.0",
        "trimesh>=4.6.0",
        "typer>=0.16.0",
        "vtk>=9.4.2",
        "zstandard>=0.22.0",
    ],
    extras_require={"test": ["hypothesis", "pytest", "SimpleITK"]},
    entry_points={
        "console_scripts": [
            f"liver-completion = {PACKAGE}.cli.main:main",
            f"completion_node = {PACKAGE}.nodes.main:completion",
            f"registration_node = {PACKAGE}.nodes.main:registration",
            f"igtl_node = {PACKAGE}.nodes.main:igtl",
            f"recorded_tf = {PACKAGE}.nodes.main:recorded_tf",
        ]
    },
)
