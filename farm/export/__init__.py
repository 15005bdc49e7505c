"""`farm export`: writes stored winners to a folder, with a manifest and a C dispatcher."""
