"""Starting, authenticating and calling Flower's SuperLink and SuperNode processes."""
