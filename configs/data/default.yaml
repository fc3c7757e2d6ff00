# An entry of a list of paths may be a mapping, with its own path, name, split, revision, columns and limit.
path: null # a JSON, JSONL, CSV or Parquet file, a Hub id, `embedded`, or a list; null takes the model's default_data
name: null # a Hub data set's config
split: train # and its split
revision: null # and its branch, tag or commit
columns: # for a layout that is not recognised: messages, or prompt and reply
  messages: null
  prompt: null
  reply: null
  system: null
limit: null # only this many records of each, drawn by the seed
max_length: 4096 # tokens; longer examples are dropped and counted
validation: auto # a file, a share of the data, or null; auto holds out a small share if the data can spare one
