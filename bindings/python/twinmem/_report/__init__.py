"""The report on a trace: its diagnosis, its summary and its page."""
