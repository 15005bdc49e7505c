"""The loop IR: its statements, ways to walk them, a verifier and a print."""
