"""Constraints on design variables. These modules work on values: arrays with one column for each variable."""
