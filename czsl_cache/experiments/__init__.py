"""Operations on several runs: sweeps, comparisons, reports and the papers' tables."""
