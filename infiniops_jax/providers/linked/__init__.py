"""Finds functions in a library that another package installed, and checks that they are safe to call.

Nothing here knows an operator or imports the rest of `infiniops_jax`: the build runs it too.
"""
