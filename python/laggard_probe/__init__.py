"""The loads of `laggard probe`, on the user's own PyTorch. See docs/probes.md.

`laggard probe` decides what runs when, and judges the results. This package only measures.
"""
