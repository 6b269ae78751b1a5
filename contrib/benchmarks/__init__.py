"""The driver behind contrib/bench. The programs that it runs are in programs/."""
