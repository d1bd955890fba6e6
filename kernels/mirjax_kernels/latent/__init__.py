"""Multi-head latent attention over a paged cache of latents, with a dense reference and a module for each back end."""
