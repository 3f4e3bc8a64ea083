"""What a run saw in a question: attention, and each word's effect on the probability."""
