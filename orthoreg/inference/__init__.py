"""Tests, intervals and bounds that are computed from the residuals."""
