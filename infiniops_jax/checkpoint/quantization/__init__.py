"""Quantised checkpoints: what their configs say, how their tensors are laid out, and packing them."""
