# DDP on several machines. On each, add:
#   --num_machines M --num_processes TOTAL --machine_rank R --main_process_ip ADDRESS_OF_MACHINE_0
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
