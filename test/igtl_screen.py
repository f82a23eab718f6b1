"""A client on OpenIGTLink's C++ library. Like Slicer, it keeps the last message of each device for ever."""

import json
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

HEADERS = Path("/usr/include/openigtlink")


def build_client(folder):
    if not (HEADERS.is_dir() and shutil.which("c++")):
        pytest.skip("needs OpenIGTLink's C++ library: apt install g++ libopenigtlink-dev")
    source, program = Path(__file__).with_name("igtl_client.cpp"), folder / "igtl_client"
    subprocess.run(["c++", "-w", f"-I{HEADERS}", source, "-lOpenIGTLink", "-o", program], check=True)
    return program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def decoded(text):
    return bytes.fromhex(text).decode()


class Screen:
    def __init__(self, program, port):
        self.process = subprocess.Popen([program, str(port)], stdout=subprocess.PIPE)
        self.devices, self.stamps_s = {}, {}
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    kind, name, stamp_s, *content = json.loads(line)
                    self.stamps_s[kind] = stamp_s
                    self.devices = self.devices | {(kind, decoded(name)): content}

    def close(self):
        self.process.kill()
        self.wait()

    def wait(self):
        """For the connection's end. Zero if every message could be unpacked."""
        self._reader.join(60)
        return self.process.wait(60)

    def _all(self, kind):
        return {name: content for (each, name), content in self.devices.items() if each == kind}

    @property
    def status(self):
        return decoded(self._all("STRING").get("status", [""])[0])

    @property
    def transforms(self):
        return {name: np.array(rows) for name, rows in self._all("TRANSFORM").items()}

    @property
    def models(self):
        """(n, 3 corners, 3) for each one that has any triangle."""
        return {name: np.reshape(corners, (-1, 3, 3)) for name, corners in self._all("POLYDATA").items() if corners}

    @property
    def points(self):
        """The position, diameter and colour of each visible one."""
        return {decoded(name): rest for name, *rest in self._all("POINT").get("targets", []) if rest[2][3] > 0}

    @property
    def is_blank(self):
        """Nothing is drawn, and a CT of 500 mm under the transform is under 1 mm wide and over 5 m away."""
        gone = [500 * np.linalg.norm(T[:3, :3], 2) < 1 and abs(T[:3, 3]).max() > 5000 for T in self.transforms.values()]
        return gone == [True] and not self.models and not self.points
