# zero_shot, or --method pcbm or conda with concepts from their names, on the stored features of a frozen SigLIP.
method: zero_shot
backbone: google/siglip-base-patch16-224
steps: 400
batch_size: 128
eval_batch_size: 1024
data: {image_size: 224}
optim: {lr: 0.1, weight_decay: 0}  # the cosine leaves conda a gentle rate to adapt at
views:
  eval: {squash: true}
zero_shot: {stored_features: true}
pcbm: {stored_features: true, concept_prompt: "a photo of something that {}"}
conda: {stored_features: true, concept_prompt: "a photo of something that {}", prompt: "an image of {}", source_share: 0.95}
