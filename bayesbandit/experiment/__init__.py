"""Live experiments: a policy deployed on real visitors, and the record of all that happened."""

from bayesbandit.experiment.live import Choice, Experiment
from bayesbandit.experiment.stopping import Recommendation
from bayesbandit.storage.sqlite import StorageError

__all__ = ["Choice", "Experiment", "Recommendation", "StorageError"]
