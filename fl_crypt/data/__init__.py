"""Image datasets: decoded once, cached as uint8 arrays, and partitioned among the clients."""
