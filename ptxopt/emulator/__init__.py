"""Executes PTX on the CPU, with checks that a GPU does not make, by translating it to C.

memory = Memory()
program = Program(parse(ptx), memory)
counts = program.kernel("name").launch(grid, block, shared_bytes, parameter_block)
"""
