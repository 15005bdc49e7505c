"""`farm evidence`: what was shown of a winner, and what was not."""
