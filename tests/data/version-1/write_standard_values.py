"""Wrote the checkpoint `standard-values`. Never rewrite it."""

import argparse
import datetime as dt
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import tensorkeep as tk

STATE = {
    "moments": [dt.datetime(2024, 5, 6, 7, tzinfo=dt.timezone.utc), dt.date(2024, 5, 6), dt.time(7, 8)],
    "numbers": [dt.timedelta(1, 2, 3), Decimal("0.10"), Fraction(1, 3), uuid.UUID(int=7)],
    "spans": [range(1, 9, 2), slice(None, 3)],
    "args": argparse.Namespace(rate=0.5),
}

if __name__ == "__main__":
    tk.save(Path(__file__).parent / "standard-values", STATE)
