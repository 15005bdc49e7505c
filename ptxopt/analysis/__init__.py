"""What can be proved of a kernel: its basic blocks, dependences, addresses, known low bits and aliasing."""
