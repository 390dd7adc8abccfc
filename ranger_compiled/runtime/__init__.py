"""Steps many tensors in place, through kernels or eagerly. It knows no buffer by name."""
