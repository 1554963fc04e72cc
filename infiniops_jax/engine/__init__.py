"""Runs requests on any model that follows the protocol. It knows no family, file or text."""
