"""Architecture search on real training runs."""

from bayesbandit.searching.session import Search, Trial, search

__all__ = ["Search", "Trial", "search"]
