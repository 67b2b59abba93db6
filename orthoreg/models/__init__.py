"""The models: each declares its nuisances and its score."""
