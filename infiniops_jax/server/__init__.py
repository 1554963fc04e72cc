"""An HTTP server with OpenAI's API, as a client of `LLM.submit`.

Its modules need the extra `serve`, except `access` and `limits`, which the command line reads for its flags.
"""
