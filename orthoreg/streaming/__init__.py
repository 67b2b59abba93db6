"""Double machine learning on data that keeps arriving.

model, report          OrthoSGD and its checkpoints; a state -> results
warmup, stream         chunks of frames -> mini-batches of rows
checks                 what is refused, and why
engine, monitor        one step on θ; drift and running moments
sieve, ridge, learner  the nuisances: ours, its algebra, or a user's
basis, selection       features of the controls, and their choice
losses, paper          the losses; the paper's algorithms, on arrays
"""

from orthoreg.streaming.losses import Loss
from orthoreg.streaming.model import OrthoSGD
from orthoreg.streaming.paper import osgd, sgd

__all__ = ["Loss", "OrthoSGD", "osgd", "sgd"]
