"""Models that are built from ordinary fits: distributions, intervals and additive shapes."""
