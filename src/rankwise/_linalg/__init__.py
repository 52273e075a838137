"""Dense linear algebra in row blocks: Gram matrices, singular values, leading subspaces."""
