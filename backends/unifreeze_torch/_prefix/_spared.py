"""Counts the work of linear maps in padded calls, so that a plan says how much of it gained."""

from dataclasses import dataclass

_NOTABLE = 0.05  # of the work, from which a plan gives the reason for it
_TOO_FEW = "too few rows would be left out to repay gathering the others at these layers' size"


@dataclass
class Spared:
    """The work of linear maps on tokens, in multiplications as if every row were computed.

    A trial is not counted, nor is a map whose result came from the cache.

    Attributes:
        work: Of all those maps.
        skipping: Of those that left rows out.
        too_few: Of those that would have left out too few to gain.
        beginning: Of those in batches whose examples begin alike.
        sharing: Of those that computed that beginning once.
        sharing_end: The operation after which a map was first unable to.
    """

    work: int = 0
    skipping: int = 0
    too_few: int = 0
    beginning: int = 0
    sharing: int = 0
    sharing_end: str = ""

    def add(self, other: "Spared") -> None:
        self.work += other.work
        self.skipping += other.skipping
        self.too_few += other.too_few
        self.beginning += other.beginning
        self.sharing += other.sharing
        self.sharing_end = self.sharing_end or other.sharing_end

    def notes(self) -> list[str]:
        """The plan's lines on padding, and on a shared beginning."""
        return [line for line in (self._on_padding(), self._on_sharing()) if line]

    def _on_padding(self) -> str:
        are_too_few = self.too_few > _NOTABLE * self.work
        if not self.skipping:
            return f"Linear maps run on all tokens, since {_TOO_FEW}." if are_too_few else ""
        share = f"{self.skipping / self.work:.0%} of their work"
        line = f"Linear maps run on real tokens only, in {share} after the first call."
        return f"{line} Elsewhere, {_TOO_FEW}." if are_too_few else line

    def _on_sharing(self) -> str:
        end = f"Sharing a batch's beginning ends at {self.sharing_end}." if self.sharing_end else ""
        if not self.sharing:
            return end
        return (
            "The tokens that all examples of a batch begin with are computed once, in "
            f"{self.sharing / self.beginning:.0%} of the linear maps' work. {end}"
        ).rstrip()
