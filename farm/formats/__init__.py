"""Other tuners' file formats: T1 tuning problems, and tables of recorded results."""
