"""Floors under shares, and the evidence that stops a test. Studies and experiments share them."""
