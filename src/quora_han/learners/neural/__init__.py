"""The networks, and how TensorFlow trains them."""
