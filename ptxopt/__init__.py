"""PTX: parse it, analyse it, transform it, count its features, and execute it on the CPU."""
