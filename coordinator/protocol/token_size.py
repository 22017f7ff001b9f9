"""The limit on a token, apart from the code that reads one, which is slow to import."""

MAX_TOKEN_CHARS = 16 * 1024
