# If `path` is a list, each entry may be a mapping with its own path, name, split, revision, columns and limit.
path: null # a file, a folder, a pattern of files, a Hub id, `embedded`, or a list; null takes the model's default_data
name: null # the config (subset) of a Hub data set
split: train # the split of a Hub data set or a folder
revision: null # the branch, tag or commit of a Hub data set
columns: # your own column names, if they are not recognised: messages, or prompt and reply, or text
  messages: null
  prompt: null
  reply: null
  text: null
  system: null
  ignore: [] # columns to read as if they were not there
limit: null # use a random sample of this many records from each data set, drawn by the seed
max_length: 4096 # in tokens; longer chats are dropped and reported, and longer plain text is split into windows
max_splits: 16 # most examples made from one chat if its template rewrites earlier turns; null is no limit
validation: auto # a file, a fraction of the data, or null; auto holds out 2%, from 4 to 256 examples, if there are 64
