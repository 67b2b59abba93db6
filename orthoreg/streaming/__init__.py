"""Double machine learning on data that keeps arriving.

model, options         OrthoSGD, and the checks of its arguments
checkpoint             a stream as plain data
warmup, stream         chunks of frames -> mini-batches of rows
identification         rows that cannot identify the effect
batch, engine, state   a mini-batch, one step on θ, and what is remembered
sieve, ridge, learner  the nuisances: ours, its algebra, or a user's
basis, selection       the default learner's terms as features, and their choice
waves                  the features of streams that were saved in formats 1 and 2
clusters, variance     scores summed by cluster; errors and degrees of freedom
monitor                drift, outliers and dependent neighbours
report, results        a state -> its record and notes; StreamResults
predictor              the nuisances that results predict with
paper                  the paper's algorithms, on arrays
"""

from orthoreg.streaming.losses import Loss
from orthoreg.streaming.model import OrthoSGD
from orthoreg.streaming.paper import osgd, sgd
from orthoreg.streaming.results import StreamResults

__all__ = ["Loss", "OrthoSGD", "StreamResults", "osgd", "sgd"]
