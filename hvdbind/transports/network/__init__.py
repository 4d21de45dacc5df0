"""Ranks on several hosts. The hub orders their messages, and MPI or Gloo carries their data."""
