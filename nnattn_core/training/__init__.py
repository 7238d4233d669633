"""The training loop, optimisers and ranks. This file imports nothing, because Python 3.8 imports `optimizers`."""
