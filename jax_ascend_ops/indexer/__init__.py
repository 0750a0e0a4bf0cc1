"""IndexerQuantCache, and the lightning indexer that reads its cache."""
