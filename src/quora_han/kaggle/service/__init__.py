"""The round trip with Kaggle, through its own command-line client."""
