"""One module an operator: its public function, checks, shape rule and `jax.numpy` definition."""
