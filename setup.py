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
    package_data={"": ["py.typed"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        shared("config"),
        shared("launch"),
        shared("models"),
    ],
    install_requires=[
        "beautifulsoup4>=4.10",
        "joblib>=1.3",
        "matplotlib>=3.7",
        "nibabel>=5.3",
        "numba>=0.59",
        "numpy>=1.26",
        "open3d>=0.18",
        "plotly>=5.20",
        "psutil",
        "pydicom>=3.0",
        "rich>=13",
        "rosbags>=0.10.11",
        "safetensors",
        "scikit-image>=0.22",
        "scipy>=1.11",
        "SimpleITK>=2.3",
        "threadpoolctl>=3.1",
        "torch>=2.2",
        "typer>=0.12",
        "vtk>=9.2",
    ],
    extras_require={"test": ["highdicom", "hypothesis", "pytest"]},
    entry_points={
        "console_scripts": [
            f"liver-completion = {PACKAGE}.cli.main:main",
            f"completion_node = {PACKAGE}.nodes.main:completion",
            f"registration_node = {PACKAGE}.nodes.main:registration",
        ]
    },
)
