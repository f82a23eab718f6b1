"""The process that py-goicp runs in. A line of JSON comes in and one goes out: first the model, then each search."""

import json
import os
import signal
import sys
from typing import Any


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # py-goicp prints from C++
    import py_goicp

    setup = json.loads(sys.stdin.readline())
    model = [py_goicp.POINT3D(*point) for point in setup["model"]]
    solver = py_goicp.GoICP()
    solver.loadModelAndData(len(model), model, 1, model[:1])
    solver.setDTSizeAndFactor(setup["cells"], setup["expansion"])
    solver.BuildDT()
    print("null", file=replies)

    for line in sys.stdin:
        # A search can only be stopped by ending its process. A fork keeps the field for the next one.
        if (child := os.fork()) == 0:
            print(json.dumps(_search(py_goicp, solver, model, json.loads(line))), file=replies)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != 0:
            print("null", file=replies)


def _search(py_goicp: Any, solver: Any, model: list, request: dict) -> dict:
    signal.setitimer(signal.ITIMER_REAL, request["deadline_s"])
    points = [py_goicp.POINT3D(*point) for point in request["points"]]
    solver.loadModelAndData(len(model), model, len(points), points)
    cube = py_goicp.TRANSNODE()
    cube.x = cube.y = cube.z = -request["reach"]
    cube.w, cube.lb, cube.ub = 2 * request["reach"], 0.0, 0.0
    solver.setInitNodeTrans(cube)
    solver.MSEThresh, solver.trimFraction, solver.doTrim = request["gap"], request["trim"], request["trim"] > 0
    mean_square = solver.Register() / solver.inlierNum
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {"mean_square": mean_square, "R": solver.optimalRotation(), "t": solver.optimalTranslation()}


if __name__ == "__main__":
    main()
