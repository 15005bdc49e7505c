"""T1, the auto-tuning community's input format, as a spec."""
