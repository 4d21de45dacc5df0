"""The hub: a small process that puts the messages of ranks on different hosts into one order.

It does across hosts what the log in shared memory does within one. No tensor data passes through
it, but for that of very small allreduces.
"""
