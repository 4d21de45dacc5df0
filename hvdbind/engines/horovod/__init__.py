"""The engine that hands every collective to an installed Horovod."""
