"""The kernel's entry, the bundler that builds it, and the round trip with Kaggle."""
