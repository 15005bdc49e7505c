"""The frozen values that the coordinator, the search, the workers and the store exchange."""
