"""Users' files: reading text as editors save it, and replacing only what the farm wrote."""
