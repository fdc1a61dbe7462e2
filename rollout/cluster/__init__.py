"""Everything that knows Ray, below the pool and the actor."""
