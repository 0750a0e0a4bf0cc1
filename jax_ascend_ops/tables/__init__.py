"""Many embedding tables in one call, and the optimisers that update only the rows that were read.

There are T tables and F features, each of which reads one table and has B bags: one for each
*sample*. Tables of one width and dtype are stored one below the other in a *stack*, which the bag's
own operators then treat as a single table. So a program grows with the number of stacks.
"""
