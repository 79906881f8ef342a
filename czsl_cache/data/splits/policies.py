"""What distinguishes the split policies."""

from dataclasses import dataclass

from ..dataset import SplitPolicyName

_MAX_UNSEEN_FRACTION = 1 / 6
"""Under `random`, the most that held-out pairs make up of val or of test."""


@dataclass(frozen=True)
class SplitPolicy:
    requires_unseen_pairs: bool
    """Whether val and test measure compositions. Otherwise they estimate the accuracy on new photos: they are mostly
    a random sample of the groups, with few images of unseen pairs."""
    min_label_share: float
    """The fraction of each label's rows that stays in train. At least one row always does."""

    def compute_row_shares(self, share: float, max_pair_row_share: float) -> tuple[float, float]:
        """Return the fractions of all rows that a held-out split takes: at most with its pairs, and as a sample."""
        if self.requires_unseen_pairs:
            return max_pair_row_share, share / 2
        return share * _MAX_UNSEEN_FRACTION, share * (1 - _MAX_UNSEEN_FRACTION)


POLICIES: dict[SplitPolicyName, SplitPolicy] = {
    "compositional": SplitPolicy(requires_unseen_pairs=True, min_label_share=0.0),
    "random": SplitPolicy(requires_unseen_pairs=False, min_label_share=0.5),
}
