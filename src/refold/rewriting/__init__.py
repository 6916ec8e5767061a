"""The offline rewrite: tasks, the engine that runs them, and the destination that commits them."""
