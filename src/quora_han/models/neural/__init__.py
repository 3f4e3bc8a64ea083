"""The networks over word vectors, and how TensorFlow trains them."""
