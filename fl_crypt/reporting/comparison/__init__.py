"""Comparisons of several runs: group by settings, lay out as a table, estimate, and report."""
