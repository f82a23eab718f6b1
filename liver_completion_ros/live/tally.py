"""What repeated searches say together."""

from liver_completion_ros.registration.settings import Settings
from liver_completion_ros.registration.verdict import Reason, Verdict


class Tally:
    def __init__(self, settings: Settings) -> None:
        self._own, self._covered_odds = settings.confirmation, settings.verdict.covered_odds
        self._leads, self._bareness = {Reason.ANOTHER_LIVER: self._own.first}, 0.0
        self._most_share = 0.0

    def add(self, verdict: Verdict, visible_share: float) -> None:
        """What was said against the liver counts less once more of it has been seen than ever before."""
        if visible_share > self._most_share:
            kept = (self._most_share / visible_share) ** self._own.outgrown
            self._leads = {
                rival: max(lead, kept * lead + (1 - kept) * self._first(rival)) for rival, lead in self._leads.items()
            }
            self._most_share = visible_share
        for rival, lead in verdict.leads.items():
            total = self._leads.get(rival, 0.0) + max(lead, -self._own.most_against)
            self._leads[rival] = min(max(total, -self._own.most), self._own.most)

    def _first(self, rival: Reason) -> float:
        return self._own.first if rival is Reason.ANOTHER_LIVER else 0.0

    def weigh_suspicion(self, verdict: Verdict, is_suspected: bool) -> None:
        """While the tracker suspects a cover, a search has only its evidence against one, and no prior odds."""
        margin = verdict.leads.get(Reason.COVERED, self._covered_odds) - self._covered_odds
        self._bareness = max(self._bareness + margin, -self._own.most_against) if is_suspected else 0.0

    @property
    def is_confirmed(self) -> bool:
        return min(self._leads.values()) > 0

    @property
    def rules_out_cover(self) -> bool:
        return self._bareness > self._own.most_against
