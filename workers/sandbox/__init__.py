"""Child processes with deadlines, in which everything that a spec names is run."""
