"""The interface of a federated algorithm, and the construction of a run's components."""
