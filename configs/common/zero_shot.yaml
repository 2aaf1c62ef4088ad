# Downloads CLIP and trains nothing. CLIP's weights have not been tried; common/siglip has been.
method: zero_shot
steps: 1
data: {image_size: 224}
