"""The opt-in `horovod` alias, and the names that only old clients need."""
