"""One interface for every learner, and the built-in ones."""
