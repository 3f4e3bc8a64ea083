"""The kinds of model, each with its features, its training and its export."""
