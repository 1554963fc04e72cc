"""Reads a checkpoint's files and tensors. It knows no family."""
