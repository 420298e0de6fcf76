"""The back ends, which implement `tree.interfaces.Backend` on the CPU and on a GPU."""
