# Paper 1's bird tasks on two CPU cores: only the heads train, on the stored features of a frozen DINOv2-small.
method: concept_uda
backbone: facebook/dinov2-small
steps: 1000
batch_size: 32
eval_every: 1000
checkpoint_every: 1000
log_every: 250
eval_batch_size: 1024
data: {image_size: 224}
network: {stored_features: true}
optim: {name: adam, lr: 0.001, weight_decay: 0.00004}
views:
  eval: {crop_fraction: 0.875}
concept_uda: {embedding_size: 16, discriminator_width: 256, lambda_c: 5, lambda_d: 0.3, tau: 0.5}
