"""The row stores, which cache row groups in Ray's object store, one store on each node of the pool."""
