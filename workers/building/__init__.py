"""What toolchains share: writing a candidate's source files, running a compiler, and reading what it made."""
