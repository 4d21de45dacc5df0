"""What the tests are built on: jobs, programs and each framework's tensors."""
