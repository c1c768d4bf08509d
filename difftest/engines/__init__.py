"""One adapter for each engine. This code runs in the engine's interpreter, and imports only what the engine has."""
