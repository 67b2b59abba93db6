"""Dask frames: the steps of a fit in memory, as passes over partitions.

One pass fixes the coding, one sums the Gram matrices, and one leaves the residuals
on the workers. The client sees counts, labels and sums, and never a row.
"""

from orthoreg.crossfit.distributed.source import DaskSource, open_frame

__all__ = ["DaskSource", "open_frame"]
