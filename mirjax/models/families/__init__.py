"""One file for each model family: how to read its config, and which layers it is made of."""
