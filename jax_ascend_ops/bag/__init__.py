"""EmbeddingBag, its gradients, and `embedding_renorm`.

The table has V rows and D columns. There are N indices, grouped into B bags, each of length L if
the indices are 2-D. A *position* is a place in the flattened indices, and the *index* at that
position names a row of the table. An index outside [0, V) is *invalid*.
"""
