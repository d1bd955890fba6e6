"""The layers that model families share. `core` and `decoder` hold all of a dense decoder's forward pass."""
