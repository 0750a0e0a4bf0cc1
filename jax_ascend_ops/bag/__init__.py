"""EmbeddingBag, its gradients, and `embedding_renorm`.

Inside this package the operands are in one canonical form, `Bags`.
"""
