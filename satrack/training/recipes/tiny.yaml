# `tiny`: `small` on smaller crops, without two encoder blocks and half of its memory attention.
# The outputs of `small` are the only labels.
task: distill
after: small
teacher: small
teacher_share: 0.25
freeze: [stem]
model: {search_pixels: 112, search_factor: 3.2, keep_ratio: 0.5, template_ratio: 0.45}
prune: {heads: [4, 4, 0, 4, 0, 4], hidden: [768, 768, 0, 768, 0, 768], memory_hidden: [512, 0, 0, 512]}

seed: 2
steps: 6000
head_rate: 6.0e-4
backbone_rate: 4.0e-5
keep_ratios: [0.5, 0.5, 0.5, 0.64]
batch: 8
templates: 3
searches: 2
text_share: 0.35
absent_share: 0.26
optimizer: soap
weight_decay: 0.02
warmup_steps: 40
decay_share: 0.7
losses: {confidence: 1.5, relevance: 0.3, identity: 0.25, mask: 2.0}
