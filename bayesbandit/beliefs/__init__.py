"""What a policy knows about the arms, and the distributions that a belief of your own can give."""

from bayesbandit.beliefs.marginals import Beta, Gamma, Normal, StudentT
from bayesbandit.beliefs.sample_means import SampleMeans, Tally

__all__ = ["Beta", "Gamma", "Normal", "SampleMeans", "StudentT", "Tally"]
