"""Counts, amounts and yes/no outcomes: the partially linear model behind a link."""
