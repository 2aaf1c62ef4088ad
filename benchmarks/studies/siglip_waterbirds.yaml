# The methods that stand on a frozen SigLIP. The results are for the data root that benchmarks.waterbirds_third makes.
recipe: common/siglip
seeds: [0, 1, 2]
tasks: [waterbirds_2, waterbirds_200]
methods:
  - {name: Linear probe, method: "benchmarks.linear_probe:LinearProbe", seeds: [0], settings: {steps: 1}}
  - {method: zero_shot, seeds: [0], settings: {steps: 1}}
  - {method: pcbm, settings: {steps: 1000, optim.schedule: constant, pcbm.concept_prompt: &prompt "a photo of a bird with {}"}}
  - {method: conda, settings: {conda.concept_prompt: *prompt}}
protocol: >
  The concepts are the names of CUB's 112 attributes. Nothing was tuned on Waterbirds. Paper 1 uses CLIP ViT-L/14, and
  CONDA's code a bank of nature, colour and texture words. The probe and zero_shot draw no random numbers.
