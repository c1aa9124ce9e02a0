# The paper's network and data, for GPUs. It starts from ODTrack-B, which you download yourself.
preset: base
checkpoint: ODTrack_ep0300.pth.tar

# Point these at the training splits only.
data:
  - {path: lasot-train, weight: 10}
  - {path: tnl2k-train, weight: 10}
  - {path: otb99-train, weight: 1}

steps: 300000
batch: 4
templates: 3
searches: 1
keep_ratios: [0.9]
text_share: 0.9
backbone_rate: 1.0e-4
head_rate: 1.0e-4
warmup_steps: 1000
decay_share: 0.17
workers: 6
save_every: 2000
