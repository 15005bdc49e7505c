"""All that needs a GPU: `make gpu`, and its rehearsal where there is none."""
