"""The ways in which a DistributedOptimizer can spare the link or the ranks' memory."""
