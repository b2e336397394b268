"""Train on data that is fetched and indexed one window of shards at a time."""
