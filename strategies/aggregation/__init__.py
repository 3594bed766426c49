"""The built-in strategies, one in each module. The server and the clients load the same class."""
