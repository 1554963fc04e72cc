"""EAGLE heads, which draft tokens from the states of the model that they were trained for."""
