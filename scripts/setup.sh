#!/usr/bin/env bash
# Sets up .venv/ for the demo and the tests. Uses the sourced ROS if there is one, and wheels of ROS if not.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv
scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT

step() { echo "== $*"; }
fail() { echo "Set-up stopped: $*" >&2; exit 1; }
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }
importable() { "$venv/bin/python" -c "import $1" 2>/dev/null; }
ros_is_sourced() { [[ -n ${ROS_DISTRO:-} ]]; }

find_python() {
  if ros_is_sourced; then
    # A ROS is compiled for one Python, which need not be the first on PATH.
    for python in ${PYTHON:-python3 /usr/bin/python3}; do
      "$python" -c 'import rclpy' 2>/dev/null && return
    done
    fail "ROS $ROS_DISTRO is sourced, but python3 cannot import rclpy. Name its Python: make PYTHON=/path/to/python3"
  fi
  [[ $(uname -s) == Linux ]] || fail "the wheels of ROS need Linux. Install ROS 2 and source it first."
  for python in ${PYTHON:-python3 python3.11 python3.12 python3.10}; do
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' 2>/dev/null && return
  done
  fail "no ROS is sourced, and the wheels of ROS need Python 3.10 to 3.12. Source ROS 2, or install one" \
    "(apt install python3.11-venv python3.11-dev, or uv python install 3.11) and run: make PYTHON=/path/to/python3.11"
}

check_system() {
  local missing=() version
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  needs() { "${@:2}" >/dev/null 2>&1 || missing+=("$1"); }
  loads() { "$python" -c "import ctypes; ctypes.CDLL('$1')"; }
  needs "python$version-venv" "$python" -c 'import ensurepip'
  # Open3D links to these.
  needs libusb-1.0-0 loads libusb-1.0.so.0
  needs libgl1 loads libGL.so.1
  needs libegl1 loads libEGL.so.1
  needs libidn2-0 loads libidn2.so.0
  needs libudev1 loads libudev.so.1
  if ! ros_is_sourced; then
    needs cmake command -v cmake
    needs g++ command -v c++
    needs "python$version-dev" test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
  fi
  ((${#missing[@]} == 0)) || fail "system packages are missing. On Debian or Ubuntu: sudo apt install ${missing[*]}"
}

make_venv() {
  local options=() made_for=$venv/ros-distro
  if [[ -f $made_for && $(<"$made_for") != "${ROS_DISTRO:-}" ]]; then
    fail ".venv was set up with another ROS, or with none. Remove it first: make clean"
  fi
  ros_is_sourced && options=(--system-site-packages)
  [[ -x $venv/bin/pip ]] || "$python" -m venv "${options[@]}" "$venv"
  echo "${ROS_DISTRO:-}" >"$made_for"
}

build_tf2_msgs() {
  # The wheels name include folders of the machine that built them, which CMake refuses.
  sed -i -E 's#/opt/python/[^";]*;?##g' "$venv"/share/*/cmake/export_*_generator_pyExport.cmake
  export AMENT_PREFIX_PATH=$venv PATH=$venv/bin:$PATH
  cmake -S scripts/tf2_msgs -B "$scratch/tf2_msgs" -DBUILD_TESTING=OFF -DPython3_EXECUTABLE="$venv/bin/python" \
    -DCMAKE_PREFIX_PATH="$venv" -DCMAKE_INSTALL_PREFIX="$venv" &&
    cmake --build "$scratch/tf2_msgs" --parallel "$(nproc)" --target install
}

build_pygoicp() {
  # It builds only with old tools, so they get a folder of their own.
  install --target "$scratch/tools" 'setuptools<70' wheel 'cython<3' autowrap &&
    PYTHONPATH=$scratch/tools PATH=$scratch/tools/bin:$PATH install --no-build-isolation --no-deps py-goicp==0.0.4
}

install_peers() {
  if ! importable py_goicp; then
    step "Building py-goicp"
    build_pygoicp >"$venv/py-goicp.log" 2>&1 ||
      echo "py-goicp did not build (see .venv/py-goicp.log). Only --solver pygoicp needs it."
  fi
  for peer in small_gicp kiss_matcher pycpd; do
    importable $peer || install --only-binary :all: $peer ||
      echo "$peer has no wheel for this machine. Only \`benchmark\` uses it."
  done
}

find_python
check_system
make_venv

step "Installing the package and its dependencies (some minutes the first time)"
requirements=(-r requirements/development.txt)
if ros_is_sourced; then
  # ROS's compiled messages need the major version of numpy that they were built with.
  requirements+=("numpy<$("$python" -c 'import numpy; print(int(numpy.__version__[0]) + 1)')")
else
  requirements+=(-r requirements/ros-wheels.txt)
fi
install "${requirements[@]}" --editable .

# Lay the package out as colcon would, so that `ros2 launch` finds it with .venv on AMENT_PREFIX_PATH.
index=$venv/share/ament_index/resource_index/packages
mkdir -p "$index" "$venv"/{lib,share}/liver_completion_ros
cp resource/liver_completion_ros "$index/"
ln -sf "$venv"/bin/{completion_node,registration_node,igtl_node,recorded_tf} "$venv/lib/liver_completion_ros/"
cp -rsf "$PWD"/{config,launch,package.xml} "$venv/share/liver_completion_ros/"

install_peers &
if ! importable tf2_msgs.msg; then
  ros_is_sourced && fail "the sourced ROS lacks tf2_msgs: sudo apt install ros-$ROS_DISTRO-tf2-msgs"
  step "Building tf2_msgs"
  (build_tf2_msgs) >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2; fail "tf2_msgs did not build."; }
fi
wait

step "Installed .venv/bin/liver-completion"
