# Downloads CLIP and trains nothing. Not yet run.
method: zero_shot
steps: 1
data: {image_size: 224}
