"""Where and when a cell trains: its folder, its processes, and the executors that start them."""
