"""The step loop: schedule, run, record."""
