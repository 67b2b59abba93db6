"""One fit, step by step: from a source of rows to the record of its results."""
