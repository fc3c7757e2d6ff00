path: null # a JSON, JSONL or Parquet file, a Hub id, or `embedded`; null takes the model's default_data
name: null # a Hub data set's config
split: train # and its split
max_length: 4096 # tokens; longer examples are dropped and counted
