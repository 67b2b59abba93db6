"""The partially linear model, with its moments and diagnostics."""
