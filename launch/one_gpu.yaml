# One process on one GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: all  # naming GPUs makes the trainer refuse to run without one
