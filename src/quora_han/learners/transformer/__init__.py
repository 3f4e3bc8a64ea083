"""A pretrained encoder, fine-tuned with PyTorch."""
