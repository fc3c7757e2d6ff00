# An entry of a list of paths may be a mapping, with its own path, name, split, revision, columns and limit.
path: null # a file, a folder, a pattern of files, a Hub id, `embedded`, or a list; null takes the model's default_data
name: null # a Hub data set's config
split: train # and its split, or a folder's
revision: null # and its branch, tag or commit
columns: # for a layout that is not recognised: messages, or prompt and reply, or text
  messages: null
  prompt: null
  reply: null
  text: null
  system: null
  ignore: [] # columns to read as if they were not there
limit: null # only this many records of each, drawn by the seed
max_length: 4096 # tokens; longer chats are dropped and counted, and longer plain text is cut into windows
max_splits: 16 # examples for one chat, where the template rewrites earlier turns; null gives every reply one
validation: auto # a file, a share of the data, or null; auto holds out a small share if the data can spare one
