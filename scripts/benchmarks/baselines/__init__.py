"""The baselines of the training benchmark, and the launcher that gives all the same job."""
