"""Moments to pass to ``fit(moment=...)``."""
