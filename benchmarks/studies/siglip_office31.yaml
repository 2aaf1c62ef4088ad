# The methods that stand on a frozen SigLIP. Run it from the repository's root.
recipe: common/siglip
seeds: [0, 1, 2]
settings: {data.concepts: benchmarks/studies/office31_concepts.csv}
tasks: [amazon_webcam, webcam_amazon]
methods:
  - {name: Linear probe, method: "benchmarks.linear_probe:LinearProbe", seeds: [0], settings: {steps: 1}}
  - {method: zero_shot, seeds: [0], settings: {steps: 1}}
  - {method: pcbm, settings: {steps: 1000, optim.schedule: constant}}
  - conda
protocol: >
  The concepts are the 28 phrases of benchmarks/explanations/phrases/office31*.txt. Their table is model-labelled, and only sets where a
  concept's value is one half. The rate and schedule were chosen on 300 amazon images, held out by data.development,
  which are among those scored. The probe and zero_shot draw no random numbers.
