"""A pytest plugin that gives each process the stand-in for CUDA. `scripts/check-gpu` names it where there is no GPU."""

import sys

import cuda_stand_in

sys.modules["torchao"] = None  # transformers would import it, and it asks a GPU for what the stand-in lacks
cuda_stand_in.install()
