"""What one request may ask for. docs/server.md states these."""

MAX_BODY_BYTES = 8 * 2**20  # About a million token ids. Parsing them holds the GIL for a tenth of a second.
MAX_PROMPTS = 256
MAX_SAMPLES = 128  # `n`, as at OpenAI.
MAX_STOPS = 32  # The engine's thread looks for each of them after every token.
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 128  # Each choice spells them all.
MAX_BIASES = 1024  # In `logit_bias`. The engine's thread sends them for each choice.
MAX_TEMPLATE_VALUES = 100_000  # JSON values in each field that a chat template gets: about a second's work.
MAX_SCHEMA_CHARACTERS = 64 * 2**10  # Of a JSON schema or a regular expression.
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
DEFAULT_MAX_OPEN_REQUESTS = 4096
STALL_SECONDS = 60  # For a client to send its body, and to read some more of an answer.
