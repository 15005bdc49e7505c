"""Schedules: lists of steps, and what each step does to the stages of an operator."""
