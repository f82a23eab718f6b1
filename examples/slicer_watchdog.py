"""Clears what igtl_node sent once it falls silent, which a killed node or a cut cable cannot do itself.

Start Slicer with `Slicer --python-script slicer_watchdog.py`. It runs in Slicer's Python, not in ROS's.
"""

import time

import slicer
import vtk

SILENCE_S = 1.0
NO_POSE = (0.001, 0, 0, 0, 0, 0.001, 0, 0, 0, 0, 0.001, -10_000, 0, 0, 0, 1)  # as igtl_node sends it


class Watchdog:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[int, float]] = {}  # by connector: its status's modification count, and since when

    def check(self) -> None:
        for connector in slicer.util.getNodesByClass("vtkMRMLIGTLConnectorNode"):
            nodes = [connector.GetIncomingMRMLNode(index) for index in range(connector.GetNumberOfIncomingMRMLNodes())]
            self.watch(connector.GetID(), [node for node in nodes if node], time.monotonic())

    def watch(self, connector_id: str, nodes: list, now_s: float) -> None:
        sent = {(node.GetClassName(), node.GetAttribute("OriginalNodeName")): node for node in nodes}
        status = sent.get(("vtkMRMLTextNode", "status"))
        if status is None or ("vtkMRMLModelNode", "liver") not in sent:
            return  # a connection to something else
        count, since_s = self._heard.get(connector_id, (None, now_s))
        if status.GetMTime() != count:
            self._heard[connector_id] = status.GetMTime(), now_s
        elif now_s - since_s > SILENCE_S:
            for node in nodes:
                clear(node)
            self._heard[connector_id] = status.GetMTime(), now_s


def clear(node: vtk.vtkObject) -> None:
    if node.IsA("vtkMRMLModelNode"):
        node.SetAndObservePolyData(vtk.vtkPolyData())
    elif node.IsA("vtkMRMLMarkupsNode"):
        node.RemoveAllControlPoints()
    elif node.IsA("vtkMRMLTransformNode"):
        matrix = vtk.vtkMatrix4x4()
        matrix.DeepCopy(NO_POSE)
        node.SetMatrixTransformToParent(matrix)
    elif node.IsA("vtkMRMLTextNode"):
        node.SetText("lost: igtl_node is silent")


if __name__ == "__main__":
    import qt

    slicer.liver_watchdog = Watchdog(), qt.QTimer()  # kept there, or they would be collected
    slicer.liver_watchdog[1].timeout.connect(slicer.liver_watchdog[0].check)
    slicer.liver_watchdog[1].start(100)
