"""Tables of recorded results: CSV, Kernel Tuner caches and T4 files."""
