"""What the status says when the clouds change their frame_id."""

_LATELY_S = 5.0


class FrameIds:
    def __init__(self) -> None:
        self.current = self._last = ""
        self._changed_s = self._now_s = float("-inf")
        self._alternates = False

    def note(self, frame_id: str, now_s: float) -> bool:
        """Whether this cloud is in another frame than the one before it."""
        self._now_s = now_s
        if frame_id == self.current:
            return False
        self._alternates = bool(self.remark)
        self._last, self.current, self._changed_s = self.current, frame_id, now_s
        return bool(self._last)

    @property
    def remark(self) -> str:
        """For some seconds after a change."""
        if not self._last or self._now_s - self._changed_s > _LATELY_S:
            return ""
        if self._alternates:
            first, second = sorted([self._last, self.current])
            return f"the clouds' frame_id alternates between {first} and {second}: give each camera its own topic"
        return f"the clouds' frame_id changed from {self._last} to {self.current}"
