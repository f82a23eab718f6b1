"""Child processes that do not outlive the program that started them, however that ends."""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil

COMMAND = sys.executable, "-m", "liver_completion_ros.cli.main"  # `liver-completion`, wherever that was installed


def end_with(parent_pid: int) -> None:
    """Call it in the child."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
