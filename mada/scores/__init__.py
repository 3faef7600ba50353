"""Accuracy and label-free scores of predictions, and the batched inference that produces them."""
