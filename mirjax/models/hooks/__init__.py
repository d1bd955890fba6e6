"""The hooks that run at a model's sites, for the engine's step and for `load_model`'s model alike."""
