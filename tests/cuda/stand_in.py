"""A pytest plugin that gives each process the stand-in for CUDA. `scripts/check-gpu` names it where there is no GPU."""

import cuda_stand_in

cuda_stand_in.install()
