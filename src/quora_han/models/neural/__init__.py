"""The networks over word vectors, and how TensorFlow trains them.

Read them in this order:

- `networks`: the Hierarchical Attention Network, and the other networks.
- `layers`: how a batch is laid out without padding, and attention and the CNN on that layout.
- `recurrent`: the GRU and the LSTM, in one form for a CPU and another for a GPU.
- `fit`: the training loop, and prediction.
- `engine`: a network's traced graphs, and how a batch reaches them.
- `backend`: the import of TensorFlow, and the choice of a compute path.

The rest of the package sees only `learner`. `export` writes the same networks in ONNX.
"""
