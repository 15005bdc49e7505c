"""Workers on Ray. The coordinator holds a `Fleet`; Ray's driver is a child process behind it."""
