# Downloads CLIP, and needs the transformers extra. Not yet run.
method: zero_shot
steps: 1
data: {source: "mnist:train", test: "usps:test", image_size: 224}
zero_shot: {prompt: 'a photo of the number: "{}".'}
