"""The formats of labels. Each `survey` says how much of an inventory it explains, and how to read that."""
