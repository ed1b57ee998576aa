# Muon, or for a pretrained model AdamW.
defaults: [muon]
