"""Finds out when and where a run went wrong.

series.py    lists the checkpoints to look at: a run's steps, or those that were named
measures.py  reads each tensor once, for its norm and its values that are not finite
verdict.py   says which steps are bad
"""
