"""Exact attention in tiles: softmax(Q K' + mask) V and its gradients, without the matrix of scores."""
