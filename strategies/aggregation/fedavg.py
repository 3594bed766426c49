"""`strategy=fedavg`: federated averaging."""

from fl_crypt.methods.strategy import Strategy


class FedAvg(Strategy):
    """The mean of the clients' weights, weighted by their image counts (McMahan et al. 2017)."""

    steps_on_device = True
