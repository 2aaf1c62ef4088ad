extends: rce/mnist_usps_cpu
method: source_target
