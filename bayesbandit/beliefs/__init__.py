"""What a policy knows about the arms."""

from bayesbandit.beliefs.sample_means import SampleMeans, Tally

__all__ = ["SampleMeans", "Tally"]
