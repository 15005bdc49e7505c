"""`int6_sparse_matmul`: its format, its definition, and its kernel for sparse tensor cores."""
