"""Which page holds what, and who uses it. This is bookkeeping only: the pages themselves are the runtime's."""
