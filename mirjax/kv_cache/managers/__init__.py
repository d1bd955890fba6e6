"""One manager for each kind of layer state. `KVCacheCoordinator` calls them in turn."""
