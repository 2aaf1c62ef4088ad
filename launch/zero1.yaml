# DeepSpeed ZeRO 1: the ranks divide the optimiser's state. Runs on GPUs or CPU processes.
# Give the number of ranks with --num_processes; for several machines, add the flags named in multi_node.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
rdzv_backend: static
same_network: true
deepspeed_config:
  zero_stage: 1
  zero3_init_flag: false
  # The other launchers write the whole environment, secrets included, to .deepspeed_env.
  deepspeed_multinode_launcher: standard
