"""Double machine learning on data that keeps arriving.

model, report          OrthoSGD and its checkpoints; a state -> results
warmup, stream         chunks of frames -> mini-batches of rows
identification         rows that cannot identify the effect
batch, engine          a mini-batch, and one step on θ
monitor, clusters      drift and outliers; dependent rows
sieve, ridge, learner  the nuisances: ours, its algebra, or a user's
basis, selection       features of the controls, and their choice
paper                  the paper's algorithms, on arrays
"""

from orthoreg.learners.families import Loss
from orthoreg.streaming.model import OrthoSGD
from orthoreg.streaming.paper import osgd, sgd

__all__ = ["Loss", "OrthoSGD", "osgd", "sgd"]
