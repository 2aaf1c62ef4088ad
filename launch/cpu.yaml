# DDP between CPU processes, with any GPUs hidden.
# Accelerate's MULTI_CPU needs MPI and silently starts one process without it; MULTI_GPU starts them all.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: "-1,-1"
