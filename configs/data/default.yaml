# An entry of a list of paths may be a mapping, with its own path, name, split, columns and limit.
path: null # a JSON, JSONL, CSV or Parquet file, a Hub id, `embedded`, or a list; null takes the model's default_data
name: null # a Hub data set's config
split: train # and its split
columns: # for a layout that is not recognised: messages, or prompt and reply
  messages: null
  prompt: null
  reply: null
  system: null
limit: null # only the first records of each
max_length: 4096 # tokens; longer examples are dropped and counted
