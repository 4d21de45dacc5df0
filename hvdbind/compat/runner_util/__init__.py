"""`horovod.runner.util`"""
