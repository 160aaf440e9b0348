"""A trainer whose whole step is one static function. It needs the `train` extra."""

from dy2st.training import extra  # noqa: F401  First, so that its error is the one seen.
from dy2st.training.callbacks import Callback, CSVLogger, EarlyStopping, ModelCheckpoint
from dy2st.training.metrics import Accuracy, Metric
from dy2st.training.model import Model
from dy2st.training.sampler import DistributedBatchSampler

__all__ = [
    "Accuracy",
    "CSVLogger",
    "Callback",
    "DistributedBatchSampler",
    "EarlyStopping",
    "Metric",
    "Model",
    "ModelCheckpoint",
]

__dy2st_converts__ = True
"""The steps are written on the public names, and are converted like any user's code."""
